"""The REST routes for uploads, outputs, volumes, named storage and git commits."""
