"""Reads settings from the environment and sets up logging. `settings.py` imports it before Django is set up."""
