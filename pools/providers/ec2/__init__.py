"""The provider of `aws` infra, which rents an EC2 instance for each worker."""
