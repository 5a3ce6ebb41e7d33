"""Finds the workers that fail an array by their own fault. jobs/planner/suspicion.py has the rules."""
