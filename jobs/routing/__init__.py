"""Decides at launch where each task will run, and refuses a task that could never start. Start at router.py."""
