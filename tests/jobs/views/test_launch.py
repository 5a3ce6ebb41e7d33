"""The launch and rerun form."""

import html

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from jobs.actions.retry import retry
from jobs.actions.submit import Launch, submit
from jobs.models import Job
from jobs.views.launch import examples
from skyweb.spec import Overrides
from tests.jobs.schedules.test_schedules import hourly
from tests.support.uploading import snapshot_of, upload
from users.encryption import unseal

FILES = {"train.py": "pass"}
DIGEST = snapshot_of(FILES, lambda digest, data: None)
WITH_SECRETS = "workdir: .\nsecrets:\n  IN_FILE: 'file \"marker\" é'\n  GIVEN: null\nrun: python old.py\n"


def rerun(client, job_id, edit=str, **changes):
    """Sends the form as the page fills it in, and returns the newest job."""
    form = client.get(f"/jobs/{job_id}/rerun/").context["form"]
    filled = {field.name: field.value() for field in form if field.value() is not None}
    reply = client.post(f"/jobs/{job_id}/rerun/", filled | {"yaml": edit(filled["yaml"])} | changes)
    assert reply.status_code == 302, reply.context["problems"]
    return Job.objects.latest("id")


@pytest.fixture
def owner(world):
    return world.user("owner")


@pytest.fixture
def original(owner):
    upload(owner, FILES)
    flags = Overrides(cpus="2", envs={"LR": "0.1"}, secrets={"GIVEN": "flag-marker"})
    launch = Launch(WITH_SECRETS, "train.yaml", flags, uploads={".": DIGEST}, git_commit="abc123")
    return Job.objects.get(id=submit(owner, launch).job_ids[0])


def test_a_syntax_error_gives_its_place_and_keeps_the_text(signed_in):
    """With a colon left out on line 3, the form refuses with line and column, makes no job, and keeps the text."""
    text = "name: x\nresources:\n  cpus 2\n  memory: 4\nrun: echo '<b>'\n"
    reply = signed_in().post("/launch/", {"yaml": text, "envs": "KEPT=too"})
    [problem] = reply.context["problems"]
    assert f"Line 3, column {problem.column}" in reply.text
    assert html.escape(text) in reply.text and "KEPT=too" in reply.text
    assert not Job.objects.exists()


def test_checking_says_where_it_would_run_and_makes_nothing(world, signed_in):
    world.join("box", gpus=["L4"])
    client = signed_in()
    fits = client.post("/launch/", {"yaml": "run: a\nresources: {accelerators: L4, region: x}", "check": 1})
    assert [(place.asks_for, place.pool) for place in fits.context["places"]] == [("L4:1", "default")]
    assert "region" in fits.context["warnings"][0]
    too_large = client.post("/launch/", {"yaml": "run: a\nresources: {accelerators: 'L4:8'}", "check": 1})
    assert "can never fit" in too_large.text
    assert not Job.objects.exists()


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"num_jobs": "0"}, "Copies"),
        ({"pool": "absent"}, "Pool"),
        ({"envs": "A=1\nnot a variable"}, "Environment, line 2"),
        ({"yaml": "run: a\0"}, "Null characters"),
        ({"yaml": ""}, "the file has no task"),
        ({"yaml": "workdir: .\nrun: a"}, "has not been uploaded"),
    ],
)
def test_bad_fields_are_named(signed_in, fields, says):
    assert says in signed_in().post("/launch/", {"yaml": "run: a"} | fields).text
    assert not Job.objects.exists()


def test_a_double_click_launches_once_and_an_edit_launches_again(signed_in):
    client = signed_in()
    click = {"Idempotency-Key": "k"}
    pages = [client.post("/launch/", {"yaml": text}, headers=click).url for text in ("run: a", "run: a", "run: b")]
    assert pages[0] == pages[1] != pages[2]
    assert Job.objects.count() == 2


def test_every_example_that_is_offered_can_be_launched(signed_in):
    client = signed_in()
    assert "hello.yaml" in examples()
    for name in examples():
        text = client.get("/launch/", {"example": name}).context["form"]["yaml"].value()
        assert client.post("/launch/", {"yaml": text}).status_code == 302, name
    assert client.get("/launch/?example=../pyproject.toml").status_code == 404


def test_an_opened_file_is_read_as_editors_save_it(signed_in):
    def read(content):
        return signed_in().post("/read-file/", {"file": SimpleUploadedFile("t.yaml", content)})

    assert read("run: é\r\n".encode("utf-16")).json() == {"name": "t.yaml", "text": "run: é\n"}
    assert "not UTF-8" in read(b"run: \xe9\xe9 latin").text
    assert read(b"#" * (1 << 20) + b"#").status_code == 413


def test_a_rerun_keeps_code_secrets_and_flags(signed_in, owner, original):
    client = signed_in(owner)
    assert "marker" not in client.get(f"/jobs/{original.id}/rerun/").text
    job = rerun(client, original.id, lambda text: text.replace("old.py", "new.py").replace("\n", "\r\n"))
    task, submission = job.submission.spec.tasks[0], job.submission
    assert (job.retry_of, job.name, task.run) == (original, "train", "python new.py")
    assert (submission.uploads, submission.git_commit) == ({".": DIGEST}, "abc123")
    assert (task.resources[0].cpus, task.envs) == (2, {"LR": "0.1"})
    assert unseal(submission.sealed_secrets) == [{"IN_FILE": 'file "marker" é', "GIVEN": "flag-marker"}]
    assert "marker" not in submission.yaml + str(submission.spec_json) + str(submission.overrides_json)


def test_a_rerun_can_drop_flags_and_replace_secrets(signed_in, owner, original):
    changes = {"flags": [], "secrets": "GIVEN=typed-beside"}
    job = rerun(signed_in(owner), original.id, lambda text: text.replace("REDACTED", "typed-in-file"), **changes)
    assert (job.submission.spec.tasks[0].resources[0].cpus, job.submission.overrides_json) == (None, {})
    assert unseal(job.submission.sealed_secrets) == [{"IN_FILE": "typed-in-file", "GIVEN": "typed-beside"}]


def test_a_rerun_warns_of_a_placeholder_left_in_a_script(world, signed_in):
    job_id = world.submit("secrets: {KEY: the-marker}\nrun: login the-marker")
    assert "A script has REDACTED" in rerun(signed_in(), job_id).submission.warnings[-1]


def test_each_stage_keeps_its_own_secret(world, signed_in):
    stages = [f"name: {name}\nsecrets: {{KEY: &key of-{name}, SAME: *key}}\nrun: a\n" for name in ("one", "two")]
    job_id = world.submit("---\n".join(["name: both\n", *stages]))
    job = rerun(signed_in(), job_id, lambda text: "---\n".join(text.split("---\n")[index] for index in (0, 2, 1)))
    assert unseal(job.submission.sealed_secrets) == [{"KEY": one, "SAME": one} for one in ("of-two", "of-one")]


def test_an_admins_rerun_belongs_to_the_owner(signed_in, owner, original):
    job = rerun(signed_in(), original.id)
    assert (job.owner, job.events.get().actor, job.submission.uploads) == (owner.user, "admin", {".": DIGEST})


def test_a_member_is_rerun_alone_with_its_rank_and_sweep_values(world, signed_in):
    text = "config: {skyweb: {sweep: {SEED: [7, 8, 9]}}}\nrun: old"
    member = submit(world.admin, Launch(text)).job_ids[2]
    client, path = signed_in(), f"/jobs/{member}/rerun/"
    assert "as one job, rank 2, SEED=9" in client.post(path, {"yaml": text, "check": 1}).text
    assert "Give SEED one value" in client.post(path, {"yaml": text.replace(", 9", "")}).text
    job = rerun(client, member, lambda text: text.replace("old", "new"))
    assert (Job.objects.count(), job.retry_of_id, job.submission.array_id) == (4, member, None)
    assert job.submission.sweep_values(job.rank) == {"SEED": "9"}
    assert rerun(client, member, lambda _: "run: no sweep").rank == 0


def test_rerunning_an_array_links_each_member_to_its_own_original(world, signed_in):
    job_ids = world.submit(num_jobs=3)
    members = rerun(signed_in(), job_ids[1], scope="array").submission.jobs.order_by("rank")
    assert [job.retry_of_id for job in members] == job_ids


@pytest.mark.parametrize(
    ("text", "edit", "recorded"),
    [
        ("run: old", "old", "abc123"),
        ("run: old", "new", "abc123-dirty"),
        ("run: old\nworkdir: {url: 'https://git.test/a'}", "old", ""),  # The worker reports the commit later.
    ],
)
def test_a_rerun_of_an_edited_file_is_not_the_files_commit(signed_in, owner, text, edit, recorded):
    [job_id] = submit(owner, Launch(text, git_commit="abc123")).job_ids
    job = rerun(signed_in(owner), job_id, lambda text: text.replace("old", edit).replace("\n", "\r\n"))
    assert job.submission.git_commit == recorded


def test_a_changed_tree_stays_marked_in_schedules_and_retries(world, signed_in):
    agent, client = world.join("a"), signed_in()
    hourly(world, launch={"git_commit": "abc123-dirty"})(0)
    agent.end(first := agent.job_ids[0], exit_code=1)
    for job_id in (first, *retry(world.admin, [first]).job_ids):
        assert world.job(job_id)["git_commit"] == "abc123-dirty"
        assert "with uncommitted changes" in client.get(f"/jobs/{job_id}/").text
