"""Signing in by password, one-time link, OpenID Connect or a trusted proxy, and authenticating requests."""
