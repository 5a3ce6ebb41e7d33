"""What users and admins can do to the queue: priorities, holds and limits, and asking why a job waits."""
