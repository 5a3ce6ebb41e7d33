"""What the features' pages share: base classes for forms and Django admin, and the client's address."""
