"""Configuring infra, and what each infra has in stock and on offer."""
