"""Creating volumes, and the rules for where a task that mounts them can run."""
