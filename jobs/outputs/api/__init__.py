"""The REST routes of outputs, for users and for agents."""
