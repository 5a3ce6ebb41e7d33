"""The scheduler's pass, which loads rows, applies the planner's decisions and commits. Start at loop.py."""
