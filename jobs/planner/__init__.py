"""The scheduler's decisions, as functions of plain values that read no database or clock. Start at planning.py."""
