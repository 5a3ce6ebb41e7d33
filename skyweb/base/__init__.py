"""What every app builds on: errors, write transactions, plugins and other helpers. It has no models."""
