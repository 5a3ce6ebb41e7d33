"""Retention: deletes old logs, outputs and other data, by age and by total size."""
