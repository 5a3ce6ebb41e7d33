"""Workspaces: their members, their privacy and the infra that they may use."""
