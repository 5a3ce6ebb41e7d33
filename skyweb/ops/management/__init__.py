"""The operator's management commands."""
