"""Providers, which create, list and delete the machines of workers. base.py defines the interface."""
