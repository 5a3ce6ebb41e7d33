"""Gives a job `sudo` and the system's package manager, with a root that is root only inside the job."""
