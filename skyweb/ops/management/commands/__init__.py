"""The commands for backup, restore, migration and retention."""
