"""Parses scalar values with a syntax of their own: durations, sizes, accelerators, ports, infra and sweeps."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from skyweb.spec.limits import MAX_JOBS, MAX_NUMBER
from skyweb.spec.problems import quote
from skyweb.spec.values import Accelerator, Problem, SpecError

NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
UNIT = r"[KkMmGgTtPp][BbIi]"
CPUS = rf"({NUMBER})\+?"
MEMORY = rf"({NUMBER}) ?(?:({UNIT})?\+?|([xX]))"
DISK = rf"({NUMBER}) ?({UNIT})?"
DURATION = rf"{NUMBER}|(?:{NUMBER} ?[smhdwSMHDW] ?){{1,5}}|[0-9]{{1,6}}:[0-5][0-9]:[0-5][0-9]"

GIB = {"k": 2**-20, "m": 2**-10, "g": 1, "t": 2**10, "p": 2**20}
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_duration(text: str | float) -> float:
    """Converts a duration such as `90`, `4h`, `1h30m` or `1:30:00` to seconds."""
    text = _match(DURATION, str(text), "a duration; write seconds, or 30s, 10m, 1h30m, 2d, 1w")[0].lower()
    if ":" in text:
        text = "{}h{}m{}s".format(*text.split(":"))
    seconds = sum(float(amount) * SECONDS[unit or "s"] for amount, unit in re.findall(rf"({NUMBER}) ?([a-z]?)", text))
    return seconds and _positive(seconds)


def parse_accelerator(text: str) -> Accelerator:
    """Parses a GPU request: by model (`L4`, `L4:2`), any model (`:2`), or by memory (`24GB+`, `nvidia:24GB+:2`)."""
    count = rf"(?: ?: ?({NUMBER}))?"
    if match := re.fullmatch(rf"(?:([A-Za-z]{{1,32}}):)?({NUMBER})([MmGgTt])[Bb](\+?){count}", text.strip()):
        vendor, size, unit, or_more, amount = match.groups()
        memory = _positive(float(size) * GIB[unit.lower()])
        return Accelerator("", _positive(float(amount or 1)), memory, bool(or_more), (vendor or "").lower())
    expected = "an accelerator; write L4, L4:2 or 24GB+:2, or a list for several choices"
    name, amount = _match(rf"(?=.)([\w$][\w${{}}. -]{{0,63}})?{count}", text, expected).groups()
    if name and re.fullmatch(NUMBER, name) and not amount and float(name) <= 64:
        raise invalid(f"{quote(name)} names no model; write L4:{name}, or :{name} for any model")
    return Accelerator((name or "").strip(), _positive(float(amount or 1)))


def parse_cpus(text: str) -> float:
    return _positive(float(_match(CPUS, text, "a number of CPUs; write 4, 0.5 or 4+")[1]))


def parse_memory(text: str) -> tuple[float, bool]:
    """Returns the amount in GiB, and whether it is per CPU, as in `4x`."""
    expected = "an amount of memory; write 16 (GiB), 16+, 512MB, 16GB, or 4x for 4 GiB a CPU"
    amount, unit, per_cpu = _match(MEMORY, text, expected).groups()
    return _positive(float(amount) * GIB[(unit or "g")[0].lower()]), bool(per_cpu)


def parse_disk(text: str) -> int:
    amount, unit = _match(DISK, text, "a disk size; write 100 (GiB) or 1TB").groups()
    size = _positive(float(amount) * GIB[(unit or "g")[0].lower()])
    if size % 1:
        raise invalid(f"{quote(text)} is not a whole number of GiB; round it up")
    return int(size)


def parse_number(text: str) -> float:
    return float(_match(NUMBER, text, "a number")[0])


def parse_autostop(text: str) -> bool:
    """Returns whether autostop is enabled."""
    _match(rf"(?i)true|yes|on|false|no|off|{NUMBER}[mhdw]?", text, "an idle time; write true, minutes or 1h")
    return text.lower() not in ("false", "no", "off")


def parse_ports(text: str) -> str:
    for part in text.split(","):
        ends = _match(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part, "a port; write 8080 or 8000-8010")
        if not 1 <= int(ends[1]) <= int(ends[2] or ends[1]) <= 65535:
            raise invalid(f"{quote(part)} is out of range; ports go from 1 to 65535, the lower one first")
    return text


def parse_infra(text: str) -> str:
    expected = "an infra; write local, ssh/NAME or provider/region/zone"
    provider, rest = _match(r"(\*|[A-Za-z][\w-]{0,63})((?:/[^\s/]{1,255}){0,8})/?", text, expected).groups()
    provider = "kubernetes" if provider.lower() == "k8s" else provider.lower()
    if provider != "kubernetes" and rest.count("/") > 2:
        raise invalid(f"{quote(text)} is not {expected}")
    return provider + re.sub(r"(/\*)+$", "", rest)


@dataclass(frozen=True)
class Range:
    """A range in a sweep, such as `1..5`. It is lazy, so that an oversized sweep is refused before it uses memory."""

    numbers: range
    digits: int  # Numbers are padded with zeros to this width, as in `08..10`.

    def __iter__(self) -> Iterator[str]:
        return ("-" * (number < 0) + str(abs(number)).zfill(self.digits) for number in self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)


def parse_sweep(text: str) -> tuple[Range | tuple[str], ...]:
    """Parses `a,b,c`, an inclusive range `1..5`, or a mix. Returns the values of each comma-separated part."""
    parts: list[Range | tuple[str]] = []
    size = 0
    for part in map(str.strip, text.split(",")):
        if re.fullmatch(r"-?[0-9][0-9.]{0,40}\.\.[0-9.-]*", part):
            ends = _match(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})", part, "a range of whole numbers; write 1..5, or a,b,c")
            if int(ends[1]) > int(ends[2]):
                raise invalid(f"{quote(part)} is empty; write the lower number first")
            padded = [digits for digits in part.replace("-", "").split("..") if re.match("0.", digits)]
            parts.append(Range(range(int(ends[1]), int(ends[2]) + 1), max(map(len, padded), default=1)))
        elif part:
            parts.append((part,))
        else:
            raise invalid("a value is empty; write a,b,c or 1..5")
        if (size := size + len(parts[-1])) > MAX_JOBS:
            raise invalid(f"a sweep makes at most {MAX_JOBS:,} jobs; split it")
    return tuple(parts)


def invalid(message: str) -> SpecError:
    return SpecError(Problem(message))


def _match(pattern: str, text: str, expected: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text.strip(), re.ASCII):
        return match
    raise invalid(f"{quote(text)} is not {expected}")


def _positive(number: float) -> float:
    if not 0 < number <= MAX_NUMBER:
        raise invalid(f"must be above 0 and at most {MAX_NUMBER:,}")
    return number
