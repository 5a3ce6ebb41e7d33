import random
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone
from itertools import product

import pytest
from django.db import DatabaseError, connection
from django.test.utils import CaptureQueriesContext

from jobs.actions.cancel import cancel
from jobs.actions.matching import Matching
from jobs.actions.retry import retry
from jobs.actions.submit import Launch, submit
from jobs.listing import counts as listing_counts
from jobs.listing import search
from jobs.listing.filters import Filters
from jobs.listing.search import Selection
from jobs.models import Job, Tally
from jobs.states import UNFINISHED
from pools.models import Pool
from tests.support.history import seed_history
from users.models import Workspace

NAMES = ["train-1", "Train_2", "train-12", "eval", "eval-7", "export"]
LABELS = [{}, {"team": "nlp"}, {"team": "vision", "study": "nlp"}, {"team=nlp": "x"}]


def is_match(job, filters):
    """A reference implementation of the filters, in plain Python."""
    labels, search = job.submission.spec.tasks[0].labels, filters.get("search", "")
    key, has_value, value = filters.get("label", "").partition("=")
    own = {"name": job.name, "user": job.owner.username, "pool": job.pool.name, "workspace": job.workspace.name}
    return (
        all(filters.get(name, one) == one for name, one in (own | {"array": f"A{job.array_number}"}).items())
        and not ("array" in filters and is_superseded(job))
        and job.status in filters.get("status", [job.status])
        and (job.status in UNFINISHED or not filters.get("skip_finished"))
        and (search.lower() in job.name.lower() or search == str(job.id))
        and (not key or (key in labels and (not has_value or labels[key] == value)))
        and filters.get("submitted_after", job.submitted_at) <= job.submitted_at
        and job.submitted_at < filters.get("submitted_before", job.submitted_at + timedelta(1))
    )


def some_filters(chance, job):
    choices = {
        "status": [[job.status], ["FAILED", "CANCELLED"], ["RECOVERING"]],
        "skip_finished": [True],
        "name": [job.name, "train"],
        "search": ["TRAIN", "n_", "1", "t", "absent", str(job.id)],
        "user": [job.owner.username, "nobody"],
        "pool": ["default", "spare"],
        "workspace": ["default", "closed"],
        "label": ["team", "team=nlp", "study=", "nlp", "team=nlp=x"],
        "array": [f"A{job.array_number}"],
        "submitted_after": [job.submitted_at],
        "submitted_before": [job.submitted_at],
    }
    return {name: chance.choice(choices[name]) for name in chance.sample(list(choices), chance.choice([0, 1, 1, 2, 3]))}


def check_against_a_recount(caller, filters, jobs, folded):
    matches = [job for job in jobs if is_match(job, filters) and (caller.is_admin or not job.workspace.private)]
    folded = folded and "array" not in filters
    counted = [job for job in matches if not (folded and is_superseded(job)) or str(job.id) == filters.get("search")]
    selection = Selection(caller, Filters(**filters), group_arrays=folded)
    assert selection.counts == Counter(job.status for job in counted), filters
    pages = [selection.page(4)]
    while pages[-1].next:
        pages.append(selection.page(4, pages[-1].next))
    shown = [job for page in pages for job in page.jobs]
    if not folded:
        assert shown == matches, filters
        return
    numbers = [job.array_number for job in shown]
    assert numbers == sorted(set(numbers), reverse=True), filters
    assert set(shown) <= set(matches), filters
    assert set(numbers) >= {job.array_number for job in counted}, filters
    assert "status" not in filters or set(shown) <= set(counted), filters
    for array, counts in pages[0].array_counts.items():
        assert counts == Counter(job.status for job in jobs if job.array_number == array and not job.latest_try_id)


def is_superseded(job):
    return bool(job.array_id and job.latest_try_id)


@pytest.mark.slow
def test_counts_and_pages_equal_a_recount_after_every_kind_of_change(world, monkeypatch):
    monkeypatch.setattr(search, "MAX_NAMES", 2)
    monkeypatch.setattr(search, "WINDOW_GROWTH", 1)
    chance, member = random.Random(0), world.user("member")
    Workspace.objects.create(name="closed", private=True)
    Pool.objects.create(name="spare", workspace=Workspace.objects.get(name="default"))
    agents = [world.join("a", cpus=2), world.join("b", pool="spare", cpus=2)]
    for step in range(90):
        jobs, agent = list(Job.objects.order_by("id")), chance.choice(agents)
        if step % 3 == 0:
            caller, place = chance.choice(
                [(member, {}), (member, {"pool": "spare"}), (world.admin, {"workspace": "closed"})]
            )
            file = f"name: {chance.choice(NAMES)}\nrun: a\nresources: {{labels: {chance.choice(LABELS)}}}"
            submit(caller, Launch(file, num_jobs=chance.choice([1, 1, 3]), **place))
        elif step % 10 == 1:
            cancel(world.admin, [chance.choice(jobs[-4:]).id])
        elif step % 10 in (2, 7) and (
            failed := [job.id for job in jobs if job.status in ("FAILED", "CANCELLED") and not job.latest_try_id]
        ):
            retry(world.admin, [chance.choice(failed)], "")
        elif agent.running:
            agent.end(exit_code=chance.choice([0, 0, 1]))
        if chance.random() < 0.7:
            world.settle()
        listing_counts.advance(chance.randint(1, 8))
        jobs = list(Job.objects.select_related("submission", "owner", "pool", "workspace").order_by("-id"))
        for _ in range(2):
            filters = some_filters(chance, chance.choice(jobs))
            check_against_a_recount(chance.choice([member, world.admin]), filters, jobs, chance.random() < 0.5)
    assert {job.status for job in jobs if job.tallied} == {"SUCCEEDED", "FAILED", "CANCELLED"}
    assert set(Tally.objects.filter(superseded=True).values_list("facet", flat=True)) == set(Tally.Facet)


def test_a_period_is_counted_alike_from_whole_months_and_from_the_days_around_them(world):
    tick, tokyo = timedelta(microseconds=1), timezone(timedelta(hours=9))
    firsts = [datetime(year, month, 1, tzinfo=UTC) for year, month in ((2023, 12), (2024, 1), (2024, 2), (2024, 3))]
    moments = [first + step for first in firsts for step in (-tick, 0 * tick, timedelta(days=14))]
    for moment in moments:
        Job.objects.filter(id=world.submit()).update(submitted_at=moment)
    cancel(world.admin, Matching(all=True))
    world.settle()
    assert listing_counts.advance(len(moments) - 2)
    jobs = list(Job.objects.select_related("submission", "owner", "pool", "workspace").order_by("-id"))
    bounds = [None, *(moment.astimezone(tokyo) for moment in moments)]
    for after, before in product(bounds, bounds):
        filters = {name: at for name, at in (("submitted_after", after), ("submitted_before", before)) if at}
        expected = [job.id for job in jobs if is_match(job, filters)]
        selection = Selection(world.admin, Filters(**filters))
        assert (selection.counts.total(), selection.newest_ids(20)) == (len(expected), expected), filters


def test_a_long_period_is_counted_from_the_tallies(world):
    Job.objects.filter(id=world.submit()).update(submitted_at=datetime(2024, 2, 10, tzinfo=UTC))
    cancel(world.admin, Matching(all=True))
    world.settle()
    listing_counts.advance(1)
    Tally.objects.filter(facet=Tally.Facet.MONTH, value="2024-02").update(jobs=7)
    assert Selection(world.admin, Filters(submitted_before=datetime(2024, 3, 5, tzinfo=UTC))).counts == {"CANCELLED": 7}


def test_a_round_of_tallying_that_fails_counts_nothing_twice(world):
    cancel(world.admin, world.submit(num_jobs=3))
    world.settle()

    def fail_to_mark(execute, statement, *arguments):
        if statement.startswith("UPDATE jobs_job"):
            raise DatabaseError
        return execute(statement, *arguments)

    with connection.execute_wrapper(fail_to_mark), pytest.raises(DatabaseError):
        listing_counts.advance(2)
    assert [listing_counts.advance(2), listing_counts.advance(2)] == [True, False]
    assert Selection(world.admin, Filters()).counts == {"CANCELLED": 3}


@pytest.mark.slow
def test_the_longest_page_can_hold_a_submission_in_every_row(world):
    seed_history(world, 4000)
    assert (
        len({job.submission.id for job in Selection(world.admin, Filters(), group_arrays=True).page(1000).jobs}) == 1000
    )


def test_an_array_is_submitted_and_cancelled_in_a_fixed_number_of_queries(world):
    def queries(size):
        with CaptureQueriesContext(connection) as launching:
            array = submit(world.admin, Launch("run: a", num_jobs=size)).array
        with CaptureQueriesContext(connection) as cancelling:
            cancel(world.admin, [array])
        return len(launching), len(cancelling)

    queries(2)  # The first launch also creates the shape.
    assert queries(200) == queries(2000)


def test_a_users_name_is_matched_as_it_is_at_sign_in(world):
    world.submit(caller=world.user("Ann"))
    assert Selection(world.admin, Filters(user=" ANN ")).counts.total() == 1
