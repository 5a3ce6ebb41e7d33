"""The handlers of the `sky` client's calls, by subject. routes.py maps each path to its handler."""
