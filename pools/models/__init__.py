"""The tables of pools, workers, infra and volumes."""

# ruff: noqa: F401
from pools.models.drains import Drain
from pools.models.infra import LOCAL, ForeignMachine, Infra
from pools.models.pools import DEFAULT_POOL, Deployment, Pool, PoolEvent, PoolVersion
from pools.models.volumes import Volume
from pools.models.workers import JoinToken, Listening, Worker, WorkerStatus
