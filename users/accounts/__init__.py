"""User accounts: creating, editing and removing them, and importing and exporting them as CSV."""
