"""Checking, changing and resetting passwords."""
