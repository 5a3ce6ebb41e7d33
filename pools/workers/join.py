"""Letting agents in: join tokens, and the first message of each connection."""

import itertools
import logging
import math
import re
from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.db.models import Max
from django.utils import timezone

from pools.models import JoinToken, Pool, PoolEvent, Worker
from pools.workers import receipts
from skyweb import protocol
from skyweb.agent import bundle
from skyweb.base import versions
from skyweb.base.db import bulk, sql
from users import tokens

logger = logging.getLogger(__name__)
JOIN_TOKEN_LIFETIME = timedelta(days=1)
MAX_GPUS = 256
MAX_TEXT = 255
MAX_ABILITIES = 50
IN_IMAGE = "in-image"  # The worker itself runs in its file's image, as a pod does.
GIVEN = ("own:", "volume:", IN_IMAGE)


class JoinRefused(Exception):
    def __init__(self, reason: str, removed: bool = False, bundle_digest: str = "") -> None:
        super().__init__(reason)
        self.refusal = protocol.Refusal(reason, removed, bundle_digest)


def issue_join_token(pool: Pool, lifetime: timedelta = JOIN_TOKEN_LIFETIME, **fields: object) -> tuple[JoinToken, str]:
    secret = tokens.new_secret()
    expires_at = timezone.now() + lifetime
    return JoinToken.objects.create(pool=pool, digest=tokens.digest_of(secret), expires_at=expires_at, **fields), secret


def add_worker(pool: Pool, name: str | None, now: datetime, **fields: object) -> Worker:
    """A name that is taken gets a number after it. Without one, the worker is named for its pool."""
    number = (pool.workers.aggregate(last=Max("number"))["last"] or 0) + 1
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", name or "").strip("-.")[:80] or f"{pool.name}-{number}"
    taken = set(
        pool.workers.exclude(state=Worker.State.GONE).filter(name__startswith=stem).values_list("name", flat=True)
    )
    names = itertools.chain([stem], (f"{stem}-{suffix}" for suffix in itertools.count(2)))
    free = next(name for name in names if name not in taken)
    return Worker.objects.create(pool=pool, name=free, number=number, created_at=now, last_seen=now, **fields)


def admit(hello: protocol.Hello, now: datetime) -> Worker:
    """Finds or makes the worker, and starts a new epoch of it. Call it inside `writing`."""
    _check(hello)
    digest = tokens.digest_of(hello.token)
    known, changes = sql.select(Worker, "token_digest = %s", digest), bulk.Changes()
    worker = changes.track(known[0] if known else _bring_back(hello, digest, now) or _join(hello, now))
    worker.pool = sql.by_id(Pool, [worker.pool_id])[worker.pool_id]
    if worker.state == Worker.State.GONE:
        raise JoinRefused(f"Worker {worker.name} has been removed from pool {worker.pool.name}.", removed=True)
    worker.token_digest, worker.epoch, worker.connected, worker.last_seen = digest, worker.epoch + 1, True, now
    worker.inherited, worker.unreported = False, worker.unreported and hello.keeps_journal
    worker.cpus, worker.memory, worker.separate_user = hello.cpus, hello.memory, hello.separate_user
    worker.gpus = [asdict(gpu) | {"name": printable(gpu.name)} for gpu in hello.gpus]
    for name in ("address", "machine", "job_user", "limits", "agent_version"):
        setattr(worker, name, printable(getattr(hello, name)))
    worker.notice, worker.queued = worker.notice if worker.joined_at else "", False  # It waits no more.
    worker.joined_at, worker.abilities = worker.joined_at or now, _abilities(worker, hello)
    if worker.offer:  # A machine that is sold as 16 GiB reports less, and must still fit the job that it was made for.
        worker.cpus, worker.memory = (max(getattr(hello, key), worker.offer["room"][key]) for key in ("cpus", "memory"))
    changes.save()
    return worker


def job_pool_ability(version_number: int, alternative: int) -> str:
    """The ability that keeps a job's own machine for the stage and the alternative that it was made for."""
    return f"own:{version_number}:{alternative}"


def stage_of(requires: Iterable[str]) -> int:
    return next(int(word.split(":")[1]) for word in requires if word.startswith("own:")) - 1


def _abilities(worker: Worker, hello: protocol.Hello) -> list[str]:
    """The agent's own words, and those that the server has given it."""
    said = {printable(word, 1100) for word in hello.abilities[:MAX_ABILITIES] if not word.startswith(GIVEN)}
    return sorted(said | {word for word in worker.abilities if word.startswith(GIVEN)})


def printable(text: str, most: int = MAX_TEXT) -> str:
    """A worker's text, fit for a column and a terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:most]).strip()


def _bring_back(hello: protocol.Hello, digest: str, now: datetime) -> Worker | None:
    try:
        with transaction.atomic():
            return receipts.restore_worker(hello.receipt, digest, now) if hello.receipt else None
    except (IntegrityError, ValidationError, LookupError):  # The others of its batch must still get in.
        logger.exception("Could not bring back worker %s", printable(hello.name))
        return None


def _join(hello: protocol.Hello, now: datetime) -> Worker:
    valid = JoinToken.objects.filter(revoked_at=None, expires_at__gt=now, pool__down_requested_at=None)
    token = valid.select_related("worker__pool").filter(digest=tokens.digest_of(hello.join_token)).first()
    if token is None or (token.worker and token.worker.token_digest):
        raise JoinRefused("The join token is wrong, expired or revoked. `skyweb pool token POOL` makes a new one.")
    worker = token.worker or add_worker(token.pool, hello.name, now, on_server=token.on_server)
    PoolEvent.objects.create(pool=token.pool, worker=worker, at=now, message=f"Worker {worker.name} joined.")
    return worker


def _check(hello: protocol.Hello) -> None:
    if problem := versions.mismatch("agent", hello.version, protocol.OLDEST_VERSION, protocol.VERSION):
        raise JoinRefused(f"{problem} The server offers its own at {protocol.AGENT_BUNDLE}.", False, bundle.digest())
    amounts = [hello.cpus, hello.memory, *(gpu.memory or 0 for gpu in hello.gpus)]
    indexes = {gpu.index for gpu in hello.gpus}
    if not all(0 <= amount < math.inf for amount in amounts) or not len(hello.gpus) == len(indexes) <= MAX_GPUS:
        raise JoinRefused(f"A worker needs finite CPUs and memory, and at most {MAX_GPUS} distinct GPUs.")
    if len(hello.token) < 16:
        raise JoinRefused("The worker's own token is too short. Start the agent in a new folder.")
