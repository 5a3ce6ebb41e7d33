"""Estimates the rate at which jobs end, and the time until all have, from their latest runs. Times are Unix times.

The rate is the work done in a recent window, divided by the time in it during which any job ran. A job counts for the
share of its run that lies in the window, so long jobs that all end at once give the same rate as a steady stream.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

MIN_COMPLETIONS = 3
# The window covers at least this many seconds, and this many completions.
WINDOW_SECONDS, WINDOW_COMPLETIONS = 20, 20
# Seconds in which no job ran. A short pause is part of getting the next job going, and a long one is time in the queue.
# One in between is time in the queue too, unless a quarter of the jobs had such a pause, as for fetching their files.
SHORT_PAUSE, LONG_PAUSE = 1, 300
PATIENCE = 10  # Seconds by which a job may be late before the jobs count as stalled.
MIN_RUN = 0.001


class Run(NamedTuple):
    end: float
    start: float
    succeeded: bool = True


def estimate(
    ended: Sequence[Run], running_since: Iterable[float], unstarted: int, now: float
) -> tuple[float | None, float | None]:
    """Returns jobs per second and the seconds left, or None for what is not known. `ended` has the newest first."""
    if len(ended) < MIN_COMPLETIONS or ended[0].end > now + PATIENCE:  # The clock may have been set back.
        return None, None
    recent = ended[: max(WINDOW_COMPLETIONS, sum(run.end > ended[0].end - WINDOW_SECONDS for run in ended))]
    # A failure is often quick, and says little about how long the running jobs will take.
    samples = [run for run in recent if run.succeeded] or [run for run in ended if run.succeeded] or recent
    lengths = [max(run.end - run.start, MIN_RUN) for run in samples]
    usual, overdue_after = fmean(lengths), 2 * max(lengths) + PATIENCE
    ages = [max(now - since, 0) for since in running_since]
    on_time = [age for age in ages if age < overdue_after]
    if not on_time and now - ended[0].end > PATIENCE:
        return None, None

    # Before the oldest of `recent` ended, jobs that are not among them may have run too.
    opens = recent[-1].end if len(ended) >= WINDOW_COMPLETIONS else min(run.start for run in recent)
    spans = [(max(run.start, opens), run.end) for run in recent] + [(max(now - age, opens), now) for age in on_time]
    work = sum(1 if run.start >= opens else (run.end - opens) / (run.end - run.start) for run in recent)
    work += sum(min(age, now - opens) / max(age, usual) for age in on_time)
    if work <= 0 or (seconds := _busy_seconds(spans)) <= 0:
        return None, None
    rate = work / seconds

    rests = [max(usual - age, 0) for age in on_time] or [0]
    if unstarted:  # The last job cannot start before a running one has ended, and is not shared out among workers.
        return rate, max((unstarted + sum(rests) / usual) / rate, min(rests) + usual)
    return rate, (max(rests) or None) if len(on_time) == len(ages) else None


def _busy_seconds(spans: list[tuple[float, float]]) -> float:
    """Returns the time that the spans cover, with the pauses that are part of getting a job going."""
    opens = reached = min(spans)[0]
    pauses = []
    for start, end in sorted(spans):
        pauses.append(max(start - reached, 0))
        reached = max(end, reached)
    pauses.sort(reverse=True)
    recurring = pauses[max(len(pauses) // 4, MIN_COMPLETIONS - 1)]
    longest = min(max(2 * recurring, SHORT_PAUSE), LONG_PAUSE)
    return reached - opens - sum(pause for pause in pauses if pause > longest)
