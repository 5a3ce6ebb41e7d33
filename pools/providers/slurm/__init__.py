"""The provider of `slurm` infra, which submits a batch job for each worker."""
