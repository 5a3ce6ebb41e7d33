"""Pools, their workers, and the infra that supplies machines for them."""
