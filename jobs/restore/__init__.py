"""Brings a database that was restored from a backup up to date, from the journals of its workers."""
