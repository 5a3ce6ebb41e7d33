"""Writing a job's log on the worker, with its secrets masked."""
