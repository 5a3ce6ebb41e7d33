"""The agent's side of the protocol: its socket, reconciler, journal, monitoring and self-update."""
