"""Stored secrets, which task files refer to by name."""
