"""Notifications about jobs: their destinations, the outbox, and the sender."""
