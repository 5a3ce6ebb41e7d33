"""What every provider does. The provisioner is its only caller, but for the checks that users ask for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Annotated, Any, ClassVar, TypeVar

from django.conf import settings
from django.db.models import QuerySet
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pools.capacity import Room
from pools.models import Pool, Worker
from skyweb.addresses import is_loopback
from skyweb.base.errors import Refused
from skyweb.spec.values import Resources, TaskSpec
from users.access import Caller

Model = TypeVar("Model", bound=BaseModel)
Plan = dict[str, Any]
Fault = Worker.Fault
LONGEST_OPTION = 100_000

# Sealed at rest, and never shown again. For a file, the command line sends the text of the one that it is given.
Secret = Annotated[str, Field(max_length=LONGEST_OPTION, json_schema_extra={"secret": True})]
SecretFile = Annotated[str, Field(max_length=LONGEST_OPTION, json_schema_extra={"secret": True, "file": True})]


class ProviderError(Exception):
    """One sentence that gives the cause, with whatever the provider's own tools printed."""

    def __init__(self, sentence: str, output: str = "", fault: str = "") -> None:
        super().__init__(sentence)
        self.output, self.fault = output, fault


class NoPlace(ProviderError):
    """There is no room for it now, and nothing was made. The worker waits or goes elsewhere, and that is no failure."""


class Options(BaseModel):
    """What an admin says about an infra. Each field is a flag of `infra add`, and its description is the help."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, str_max_length=1000)

    server_url: str = Field(
        "", pattern=r"^(https?://[\w.:/\[\]-]+)?$", description="Where workers reach the server. Default: its own URL."
    )
    allow_http: bool = Field(False, description="Trust the network: let workers reach the server without TLS.")
    max_workers: int = Field(100, ge=1, le=10_000, description="The most workers that it has at once, in all pools.")


@dataclass(frozen=True)
class Offer:
    """One way to get a machine."""

    room: Room  # Its size. 0 CPUs or memory: not known before it is made.
    place: str = ""  # A zone or a partition. A gang's machines are all in one.
    instance_type: str = ""
    spot: bool = False
    hourly_cost: float | None = None  # US dollars; None for machines that are not rented.
    priced_on: date | None = None
    region: str = ""  # A part of its infra that may be down alone. It is its worker's host.


@dataclass(frozen=True)
class Stock:
    """A node or a partition: what it has, and what of that is free."""

    place: str
    cpus: float
    free_cpus: float | None  # None when it may not look.
    memory: float  # GiB.
    free_memory: float | None
    gpu: str = ""
    gpus: int = 0
    free_gpus: int | None = 0
    nodes: int = 1  # The amounts are sums over so many.


@dataclass(frozen=True)
class Order:
    """A worker's machine, as plain values."""

    name: str  # It starts with this deployment's prefix, and ends with the worker's id.
    host: str
    plan: Plan
    alternatives: tuple[Resources, ...] = (Resources(),)  # With an offer, only the one that it is for.
    task: TaskSpec = field(default_factory=lambda: TaskSpec(""))  # For its labels, volumes and provider_config.
    offer: Offer | None = None
    pool: str = ""

    @property
    def resources(self) -> Resources:
        return self.alternatives[0]


@dataclass(frozen=True)
class Machine:
    running: bool  # Also while it waits to start, unless it never will.
    output: str = ""  # The last words of one that has stopped.
    why: str = ""  # A sentence: what it waits for, why it has ended, or why it is about to.
    fault: str = ""  # A Fault.
    drain_at: datetime | None = None  # From then on it takes no new job, and is replaced.
    evict_at: datetime | None = None  # Then its jobs get TERM and their grace period, and recover elsewhere.
    queued: bool = False  # It waits for room, so another offer may be quicker. One that is starting does not.


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    detail: str


class Provider(ABC):
    """Its module imports its client library only inside the slow calls."""

    declared: ClassVar[type[BaseModel]] = Options
    library: ClassVar[str] = ""  # The module that the extra named after its kind installs.
    honours: ClassVar[frozenset[str]] = frozenset()  # Of the keys in skyweb.spec.unsupported.DEPENDS.
    # Whether machines are made to measure, from `offers`, so that a job can have its own. Else they are fixed hosts.
    elastic: ClassVar[bool] = False
    watch_every: ClassVar[float | None] = None  # Seconds between lists while all is well, for their notices.

    def __init__(self, infra: str, options: dict[str, Any], stock: Sequence[Stock] | None = None) -> None:
        self.infra, self.options = infra, options
        self.stock = stock  # The latest that `take_stock` gave, if it ever has.

    @property
    def kind(self) -> str:
        return self.infra.partition("/")[0]

    @property
    def max_workers(self) -> int:
        return self.options.get("max_workers") or self.declared.model_fields["max_workers"].default

    @property
    def as_server(self) -> bool:
        """Whether its agents run as the server's own user, which keeps it for admins."""
        return False

    # These may read the database, and are quick.

    @classmethod
    def clean(cls, options: dict[str, Any]) -> dict[str, Any]:
        """An admin's options as they are stored. Raises Refused."""
        return validate_options(cls.declared, options).model_dump(mode="json", exclude_defaults=True)

    def server_url(self) -> str:
        """Where its workers dial in."""
        url = (self.options.get("server_url") or settings.PUBLIC_URL or settings.LOCAL_URL).rstrip("/")
        if not (url.startswith("https:") or self.options.get("allow_http") or is_loopback(url)):
            raise ProviderError(
                f"Workers of {self.infra} would reach the server at {url}, without TLS. Give the infra an https"
                " --server-url, or --allow-http if the network is trusted."
            )
        return url

    def within(self, pin: str) -> str | None:
        """For what follows `KIND/` in a pin: the place in this infra that it means, "" for any, None for another's."""
        name, _, place = pin.partition("/")
        return place if name.lower() in ("", "*", self.infra.partition("/")[2].lower()) else None

    def offers(self, resources: Resources, task: TaskSpec) -> list[Offer]:
        """The best first. `resources.infra` is what `within` gave. Raises Refused to say why there could be none."""
        return []

    def catalogue(self) -> list[Offer]:
        """The machines with GPUs that can be rented, for `skyweb gpus`."""
        return []

    def arrange(self, worker: Worker, offers: list[Offer], resources: Resources) -> list[Offer]:
        """The order in which to try them for this worker, who gets the first that has not just failed."""
        return offers

    def hosts(self) -> list[str]:
        """The machines that it has to choose from, if they are a fixed set. If it is elastic, its regions."""
        return []

    def foresee(self, alternatives: Sequence[Resources]) -> list[Room]:
        """Each size that a worker may have, if that is known before one is made."""
        return []

    def admit(self, caller: Caller, pool: Pool, alternatives: Sequence[Resources], workers: int) -> list[str]:
        """Raises Refused for a pool that it could never serve. Returns warnings."""
        return []

    def place(self, worker: Worker) -> tuple[str, Plan]:
        """Chooses the host, and whatever else no other worker may be given. One call at a time; may raise NoPlace."""
        return self.infra, {}

    # These may be slow, run side by side, and leave the database alone. They raise ProviderError, and are idempotent.

    def survey(self, order: Order) -> Plan:
        """Makes nothing: finds what would stop `create`, and returns what to add to the plan."""
        return {}

    @abstractmethod
    def create(self, order: Order, join_token: str) -> Plan | None:
        """Starts an agent that is restarted when it crashes, and that outlives this process. May add to the plan.

        On a fixed host it is called again, without a token, for an agent that has joined and has since ended.
        """

    @abstractmethod
    def machines(self, host: str, prefix: str) -> dict[str, Machine]:
        """Lists those whose names start so. When it cannot tell, it raises."""

    @abstractmethod
    def remove(self, order: Order) -> None:
        """Returns once nothing of it is left. An orphan's order has no plan."""

    def reconnect(self, order: Order) -> None:
        """Mends a running machine's way to the server, which may have moved."""
        return

    def disconnect(self, order: Order) -> None:
        """Undoes `reconnect`, and leaves the machine alone."""
        return

    def take_stock(self) -> list[Stock]:
        """What it has now. It also renews whatever else `offers` and `catalogue` read, such as prices."""
        return []

    @abstractmethod
    def check(self) -> list[Finding]:
        """Whether workers could be made, and could reach the server."""


def validate_options(declared: type[Model], given: object, rules: Mapping[str, str] | None = None) -> Model:
    """`rules` rewords pydantic's errors, by their type. A refusal quotes no value, which may be a password."""
    try:
        return declared.model_validate(given)
    except ValidationError as error:
        texts = []
        for one in error.errors()[:5]:
            why = (rules or {}).get(one["type"]) or one["msg"].removeprefix("Value error, ")
            texts.append(f"{'.'.join(map(str, one['loc'])) or 'options'}: {why}.")
        raise Refused(" ".join(texts)) from None


def run_check(subject: str, test: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, test())
    except (ProviderError, Refused) as error:
        return Finding(subject, False, str(error))


def placed_workers() -> QuerySet[Worker]:
    """The workers that have been placed, and still hold their place."""
    placed = Worker.objects.exclude(state=Worker.State.GONE).exclude(machine_state=Worker.MachineState.GONE)
    return placed.exclude(host="").select_related("pool__workspace")
