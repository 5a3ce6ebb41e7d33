"""Draining a worker, a pool or everything. jobs/scheduler/drains.py is the scheduler's part."""
