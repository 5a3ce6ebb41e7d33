"""The output of a task with several nodes. Each node saves a part, and the parts are merged into one snapshot."""
