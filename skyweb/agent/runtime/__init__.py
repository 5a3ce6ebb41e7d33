"""Where a job's scripts run: on the host, in a sandbox or in a container."""
