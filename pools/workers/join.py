"""Admits agents: join tokens, and the Hello message that starts each connection."""

import itertools
import logging
import math
import re
from dataclasses import asdict
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.db.models import Max
from django.utils import timezone

from pools.models import JoinToken, Pool, PoolEvent, Worker
from pools.models.workers import HIDES_FILES
from pools.workers import queries, receipts
from pools.workers.abilities import is_granted
from skyweb import protocol
from skyweb.agent import bundle
from skyweb.base import compatibility
from skyweb.base.db import bulk
from users.tokens.issue import digest_of, new_secret

logger = logging.getLogger(__name__)
JOIN_TOKEN_LIFETIME = timedelta(days=1)
MAX_GPUS = 256
MAX_TEXT = 255
MAX_ADVICE = 1000
MAX_ABILITIES = 50


class JoinRefused(Exception):
    """The server does not admit an agent. `refusal` is the message to send to the agent."""

    def __init__(self, reason: str, removed: bool = False, bundle_digest: str = "") -> None:
        super().__init__(reason)
        self.refusal = protocol.Refusal(reason, removed, bundle_digest)


def issue_join_token(pool: Pool, lifetime: timedelta = JOIN_TOKEN_LIFETIME, **fields: object) -> tuple[JoinToken, str]:
    """Returns the new row and the token itself, which is not stored."""
    secret = new_secret()
    expires_at = timezone.now() + lifetime
    return JoinToken.objects.create(pool=pool, digest=digest_of(secret), expires_at=expires_at, **fields), secret


def add_worker(pool: Pool, name: str | None, now: datetime, **fields: object) -> Worker:
    """Creates a worker's row. The default name is POOL-NUMBER, and a name that is taken gets a suffix such as `-2`."""
    number = (pool.workers.aggregate(last=Max("number"))["last"] or 0) + 1
    stem = re.sub(r"[^A-Za-z0-9._-]+", "-", name or "").strip("-.")[:80] or f"{pool.name}-{number}"
    taken = set(
        pool.workers.exclude(state=Worker.State.GONE).filter(name__startswith=stem).values_list("name", flat=True)
    )
    names = itertools.chain([stem], (f"{stem}-{suffix}" for suffix in itertools.count(2)))
    free = next(name for name in names if name not in taken)
    times = {"created_at": now, "last_seen": now, "join_wait_since": now if fields.get("infra") else None}
    return Worker.objects.create(pool=pool, name=free, number=number, **times, **fields)


def admit(hello: protocol.Hello, now: datetime, leak: str) -> Worker:
    """Finds or creates the agent's worker, and records the connection. Raises JoinRefused.

    Call it inside a `writing()` transaction, so that two connections cannot get the same epoch. `leak` is the result
    of `server_files.protect`.
    """
    _validate(hello)
    digest, changes = digest_of(hello.token), bulk.Changes()
    known = queries.worker_with_token(digest)
    restored = _restore(hello, digest, now) if not known or known.unreported else None
    worker = changes.track(known or restored or _join(hello, now))
    worker.pool = queries.pool_by_id(worker.pool_id)
    if worker.state == Worker.State.GONE:
        raise JoinRefused(f"Worker {worker.name} has been removed from pool {worker.pool.name}.", removed=True)
    worker.abilities = _merged_abilities(worker, hello)
    worker.token_digest, worker.epoch, worker.connected, worker.last_seen = digest, worker.epoch + 1, True, now
    worker.joined_at, worker.inherited = worker.joined_at or now, False
    worker.cpus, worker.memory, worker.separate_user = hello.cpus, hello.memory, hello.separate_user
    worker.gpus = [asdict(gpu) | {"name": printable(gpu.name)} for gpu in hello.gpus]
    for name in ("address", "machine", "job_user", "limits", "sandbox", "agent_version"):
        setattr(worker, name, printable(getattr(hello, name)))
    worker.limits_advice = printable(hello.limits_advice, MAX_ADVICE)
    worker.sandbox_advice = printable(hello.sandbox_advice, MAX_ADVICE)
    if leak and worker.hides_server and not worker.separate_user:
        worker.abilities = [ability for ability in worker.abilities if ability != HIDES_FILES]
        worker.sandbox_advice = f"{leak} {worker.sandbox_advice}".strip()
    if worker.offer:  # A machine sold as 16 GiB reports less, but must still fit the job that it was created for.
        worker.cpus, worker.memory = (max(getattr(hello, key), worker.offer["room"][key]) for key in ("cpus", "memory"))
    changes.save()
    return worker


def printable(text: str, max_length: int = MAX_TEXT) -> str:
    """Truncates text from an agent or a provider, and blanks control characters, so it is safe to store and show."""
    return "".join(character if character.isprintable() else " " for character in text[:max_length]).strip()


def _merged_abilities(worker: Worker, hello: protocol.Hello) -> list[str]:
    """The abilities that the agent reports, and those that the server has granted to the worker."""
    reported = {printable(ability, 1100) for ability in hello.abilities[:MAX_ABILITIES] if not is_granted(ability)}
    return sorted(reported.union(filter(is_granted, worker.effective_abilities)))


def _restore(hello: protocol.Hello, digest: str, now: datetime) -> Worker | None:
    try:
        with transaction.atomic():
            return receipts.restore_worker(hello.receipt, digest, now) if hello.receipt else None
    # Do not raise: that would also fail the other agents that are admitted in the same transaction.
    except (IntegrityError, ValidationError, LookupError):
        logger.exception("Could not restore worker %s from its receipt", printable(hello.name))
        return None


def _join(hello: protocol.Hello, now: datetime) -> Worker:
    valid = JoinToken.objects.filter(revoked_at=None, expires_at__gt=now, pool__down_requested_at=None)
    token = valid.select_related("worker__pool").filter(digest=digest_of(hello.join_token)).first()
    if token is None or (token.worker and token.worker.token_digest):
        raise JoinRefused("The join token is wrong, expired or revoked. `skyweb pool token POOL` makes a new one.")
    worker = token.worker or add_worker(token.pool, hello.name, now, on_server=token.on_server)
    PoolEvent.objects.create(pool=token.pool, worker=worker, at=now, message=f"Worker {worker.name} joined.")
    return worker


def _validate(hello: protocol.Hello) -> None:
    if problem := compatibility.mismatch("agent", hello.version, protocol.OLDEST_VERSION, protocol.VERSION):
        raise JoinRefused(f"{problem} The server offers its own at {protocol.AGENT_BUNDLE}.", False, bundle.digest())
    amounts = [hello.cpus, hello.memory, *(gpu.memory or 0 for gpu in hello.gpus)]
    indexes = {gpu.index for gpu in hello.gpus}
    if not all(0 <= amount < math.inf for amount in amounts) or not len(hello.gpus) == len(indexes) <= MAX_GPUS:
        raise JoinRefused(f"A worker needs finite CPUs and memory, and at most {MAX_GPUS} distinct GPUs.")
    if len(hello.token) < 16:
        raise JoinRefused("The worker's own token is too short. Start the agent in a new folder.")
