"""The provider of `ssh` infra, which runs a worker on each of a fixed set of hosts."""
