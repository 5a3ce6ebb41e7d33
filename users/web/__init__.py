"""What this app's pages share: base classes for forms and Django admin, and reading the client's IP address."""
