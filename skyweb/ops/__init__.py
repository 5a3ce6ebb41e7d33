"""Tools for operators: backup and restore, `skyweb doctor`, metrics, and the routes of plugins."""
