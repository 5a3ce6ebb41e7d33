"""The provider of `kubernetes` infra, which runs a pod for each worker."""
