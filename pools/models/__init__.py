# ruff: noqa: F401
from pools.models.pools import (
    DEFAULT_POOL,
    LOCAL,
    Deployment,
    ForeignMachine,
    Infra,
    JoinToken,
    Listening,
    Pool,
    PoolEvent,
    PoolVersion,
    Worker,
)
from pools.models.volumes import Volume
