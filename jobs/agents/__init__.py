"""The server's end of the agents' WebSocket. skyweb/protocol.py defines the messages."""
