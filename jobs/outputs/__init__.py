"""What jobs save in $SKYWEB_OUTPUT: the snapshots of each task, which of them are kept, and how they are read."""
