"""Serves SkyPilot's `sky` client under /sky, with the same actions and access rules as skyweb's own API."""
