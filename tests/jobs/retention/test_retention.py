import io
import shutil
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from jobs.actions.cancel import cancel
from jobs.actions.retry import retry
from jobs.actions.submit import Launch, submit
from jobs.log_stores import registry as log_stores
from jobs.logs import files as log_files
from jobs.models import Allocation, Inventory, Job, Snapshot, Upload
from jobs.models.retention import removal_notices
from jobs.monitoring import samples
from jobs.outputs import space
from jobs.retention import job_data, sources
from jobs.retention import prune as retention_prune
from jobs.retention.uploads import Uploads
from jobs.schedules import actions as schedules_actions
from jobs.storage import uploads
from jobs.storage.chunks import Scope
from pools import apply
from pools.actions import create_pool, remove_worker
from pools.apply import apply_pool
from pools.models import PoolEvent
from skyweb.base.errors import Conflict, Refused
from skyweb.protocol import Sample
from tests.jobs.retention.conftest import DAY
from tests.support.outputs import bytes_on_disk, save
from tests.support.stored import store_upload
from users.models import AuditEntry


@pytest.fixture
def run(world, agent, settings):
    """A job with 100 bytes of log, an output and a sample."""

    def run_one(end=True, **options):
        job = Job.objects.get(id=world.submit(cpus="1", **options))
        node = job.allocations.get()
        log_files.write(node.id, 0, b"x" * 100)
        samples.append([Sample(node.id, 1000, 1, 1)])
        save(job.id, {"model": "x" * 100})
        if end:
            agent.end(job.id)
        return job.id

    return run_one


def upload(world, letter):
    """Stores an upload that was last used ten days ago, and returns it as a launch names it."""
    return {".": store_upload(world.admin.user, {"code": letter}, digest=letter * 64).digest}


def kept_uploads():
    return "".join(sorted(digest[0] for digest in Upload.objects.values_list("digest", flat=True)))


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and "home" not in path.relative_to(folder).parts}


def test_by_default_only_half_sent_uploads_go(world, run, prune, tmp_path):
    run(), upload(world, "a")
    before = files_in(tmp_path)
    uploads.receive(world.admin, "b" * 64, 0, b"a part")
    assert prune(later=DAY / 2) == []
    assert len(prune(later=9999 * DAY)) == 1
    assert files_in(tmp_path) == before


def test_every_reader_is_told_what_was_removed(world, run, prune, client, tmp_path):
    job, pool_event = run(), PoolEvent.objects.get().id
    limits = dict.fromkeys(["logs", "samples", "outputs", "events"], (1, 0))
    assert prune(later=DAY / 2, **limits) == []
    assert (sorted(prune()), prune()) == (sorted([job] * 4 + [pool_event]), [])
    assert not files_in(tmp_path) and not Snapshot.objects.exists()
    for route in ("logs", "logs/range", "logs/search?text=x", "outputs", "outputs.tar", "outputs/file?path=model"):
        reply = client.get(f"/api/v1/jobs/{job}/{route}")
        assert reply.status_code == 410 and f"of job {job} was removed on 20" in reply.json()["detail"]
    assert world.events(job) == ["Its earlier events were removed, by this server's retention limits."]
    assert client.get(f"/jobs/{job}/").text.count("retention limits") == 4
    assert world.status(job) == "SUCCEEDED"


@pytest.mark.parametrize(("kind", "each"), [("logs", 100), ("outputs", None), ("samples", 24)])
def test_a_size_limit_takes_the_oldest_until_the_rest_fits(run, prune, monkeypatch, kind, each):
    for module in (retention_prune, job_data):
        monkeypatch.setattr(module, "BATCH", 2)
    jobs = [run() for _ in range(5)]
    each = each or bytes_on_disk() // 5
    Job.objects.update(ended_at=Job.objects.last().ended_at)  # Cancelling an array gives its jobs one end time.
    assert prune(later=60, **{kind: (0, 2 * each)}) == []  # The jobs ended within the grace period.
    assert prune() == jobs[:3]
    run()
    assert prune() == [jobs[3]]
    assert Inventory.objects.get(name=kind).size == 2 * each


def test_an_output_that_its_owner_deletes_stops_counting(world, run, prune):
    run()
    newer = run()
    assert prune(outputs=(0, bytes_on_disk())) == []
    space.delete(world.admin, Job.objects.get(id=newer))
    run()
    assert prune() == []


def test_what_is_still_needed_stays_until_it_is_not(world, agent, run, prune, monkeypatch):
    awaited, unsent, called_back = run(), run(), run()
    running = run(end=False, after=[awaited])
    callback = Allocation.objects.create(purpose="callback", job_id=called_back, observed=3)
    monkeypatch.setattr(log_stores, "unsent_jobs", lambda: {unsent})
    assert prune(logs=(1, 1)) == []
    callback.delete()
    agent.end(running)
    assert prune() == [awaited, called_back, running]
    monkeypatch.undo()
    assert prune() == [unsent]


def test_uploads_go_unless_something_needs_them(world, agent, prune):
    def launch(letter):
        return Launch("workdir: .\nrun: a", uploads=upload(world, letter))

    waiting, ended = (submit(world.admin, launch(letter)).job_ids for letter in "ab")
    cancel(world.admin, ended)
    schedules_actions.create_schedule(world.admin, launch("c"), schedules_actions.Timing("@daily"))
    create_pool(world.admin, "bench", "default")
    apply_pool(world.admin, "bench", "pool: {workers: 1}\nworkdir: .", uploads=upload(world, "d"))
    world.settle()
    upload(world, "e"), upload(world, "f")
    assert uploads.progress(world.admin, "e" * 64).complete  # A launch is under way.
    assert (len(prune(later=60, uploads=(0, 1))), kept_uploads()) == (1, "abcde")
    assert (len(prune(uploads=(1, 0))), kept_uploads()) == (2, "acd")
    with pytest.raises(Conflict, match=r"The upload of '\.' is no longer"):
        retry(world.admin, ended)
    assert world.status(*waiting) == "RUNNING"


def test_an_upload_that_is_asked_for_during_a_round_stays(world, agent):
    upload(world, "a")
    list((source := Uploads()).refresh())
    due = source.oldest()
    uploads.progress(world.admin, "a" * 64)
    assert len(due) == 1 and source.remove(due) == []


def test_an_upload_that_has_its_row_and_no_file_is_refused(world, agent):
    """This happens after only the database is restored."""
    digests = upload(world, "a")
    shutil.rmtree(Scope.of_uploads(world.admin.user.id).folder)
    with pytest.raises(Refused, match="has expired"):
        submit(world.admin, Launch("workdir: .\nrun: a", uploads=digests))
    create_pool(world.admin, "bench", "default")
    with pytest.raises(Refused, match="has expired"):
        apply_pool(world.admin, "bench", "pool: {workers: 1}\nworkdir: .", uploads=digests)


def test_a_pool_is_never_applied_with_an_upload_that_went_meanwhile(world, agent, prune, monkeypatch):
    def prune_first(real=apply.writing):
        assert len(prune(uploads=(1, 0))) == 1
        return real()

    create_pool(world.admin, "bench", "default")
    monkeypatch.setattr(apply, "writing", prune_first)
    with pytest.raises(Refused, match="has not been uploaded, or has expired"):
        apply_pool(world.admin, "bench", "pool: {workers: 1}\nworkdir: .", uploads=upload(world, "a"))


def test_a_setup_log_stays_for_as_long_as_its_worker(world, agent, prune, client):
    create_pool(world.admin, "bench", "default")
    apply_pool(world.admin, "bench", "pool: {workers: 1}\nsetup: prepare")
    rig = world.join("rig", "bench")
    rig.end(output=b"prepared")
    assert prune(logs=(1, 0)) == []
    remove_worker(world.admin, rig.row)
    world.settle()
    assert prune() == [rig.worker_id]
    assert client.get("/api/v1/pools/bench/workers/rig/logs").status_code == 410
    assert "setup log was removed" in client.get("/pools/bench/workers/rig/").text


def test_events_leave_the_audit_log_alone(run, prune):
    run(), run()
    assert PoolEvent.objects.exists()
    prune(events=(1, 0))
    assert (PoolEvent.objects.count(), AuditEntry.objects.count()) == (0, 2)
    newest = AuditEntry.objects.last()
    prune(audit=(0, sources.ROW_BYTES))
    assert AuditEntry.objects.get() == newest


def test_a_round_that_was_cut_short_is_finished_by_the_next(world, run, settings, monkeypatch):
    job, rounds = run(), retention_prune.Rounds()
    Job.objects.update(ended_at=world.now - timedelta(2))
    settings.KEEP = {"logs": (1, 0)}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(job_data, "mark_removed", lambda *_, **__: 1 / 0)
        list(iter(rounds.step, False))
    list(iter(rounds.step, False))
    assert removal_notices(job, "logs") and Inventory.objects.get(name="logs").size == 0


def test_a_later_round_reads_no_history(run, prune, settings):
    run()
    prune(**dict.fromkeys(settings.KEEP, (30, 1e9)))
    run()
    with CaptureQueriesContext(connection) as queries:
        assert prune() == []
    for query in queries if connection.vendor == "sqlite" else ():
        for *_, step in connection.connection.execute(f"EXPLAIN QUERY PLAN {query['sql']}"):
            assert "SCAN" not in step or any(
                small in step for small in ("schedule", "pool", "audit", "sky", "kept_outputs", "jobs_upload")
            ), query


def test_a_dry_run_says_what_the_command_then_removes(world, run, settings, tmp_path, monkeypatch):
    def said(*flags):
        call_command("prune", *flags, stdout=(out := io.StringIO()))
        return out.getvalue()

    monkeypatch.setattr("jobs.background.PAUSE_WHEN_BEHIND", 0)
    run()
    Job.objects.update(ended_at=world.now - timedelta(2))
    settings.KEEP, before = {"logs": (1, settings.GIB), "outputs": (0, 0)}, files_in(tmp_path)
    assert said("--dry-run") == "logs: would remove 1 (100 B); kept within 1 day, 1 GiB\noutputs: no limit\n"
    assert files_in(tmp_path) == before
    assert said().startswith("logs: removed 1 (100 B)")
    assert [path.suffix for path in before - files_in(tmp_path)] == [".log"]


def test_the_command_removes_nothing_beside_a_database_that_is_not_the_servers(world, agent, settings, monkeypatch):
    digest, settings.KEEP = upload(world, "a")["."], {"uploads": (1, 0)}
    monkeypatch.setattr("skyweb.base.db.schema.applied", set)
    with pytest.raises(ImproperlyConfigured, match="SKYWEB_DATABASE_URL"):
        call_command("prune")
    assert uploads.find(digest)


def test_a_file_that_will_not_go_is_reported_and_stops_no_other_kind(run, prune):
    job_id = run()
    (log := log_files.path_of(Allocation.objects.get(job=job_id).id)).unlink()
    (log / "in-the-way").mkdir(parents=True)
    with pytest.raises(OSError, match=log.name):
        prune(logs=(1, 0), outputs=(1, 0))
    assert not Snapshot.objects.exists()
