"""Backing up a server to one file, and restoring it."""
