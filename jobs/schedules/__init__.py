"""Schedules: launches that recur by a cron expression."""
