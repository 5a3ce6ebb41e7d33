"""The management commands of the jobs app."""
