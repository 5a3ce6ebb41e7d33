"""A launch's storage and memory grow with the size of its request, not with how many tasks share a value."""

import json
import tracemalloc

import pytest
from django.apps import apps

from jobs.actions.retry import retry
from jobs.actions.submit import Launch, submit
from jobs.models import Submission
from skyweb.base.db.json_values import to_json
from skyweb.spec import Overrides, SpecError, parse
from users.secrets.actions import set_secret

MB = 1_000_000
STAGES = 40
LARGE = {f"V{number}": str(number) * 50_000 for number in range(4)}
SMALL = {f"V{number}": "v" for number in range(300)}
ALTERNATIVES = "[" + ", ".join(f"G{number}" for number in range(250)) + "]"


def stages(text="run: work", first=""):
    return "\n---\n".join([first or text, *(text.replace("#", str(stage)) for stage in range(1, STAGES))])


def stored_bytes():
    models = (model for app in ("jobs", "pools") for model in apps.get_app_config(app).get_models())
    return sum(len(json.dumps(list(model.objects.values_list()), default=str)) for model in models)


def peak_of(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("yaml", "flags", "given"),
    [
        pytest.param(stages(), {"envs": LARGE}, LARGE, id="large envs"),
        pytest.param(stages("run: work\nenvs: {OWN: a#}"), {"envs": SMALL}, SMALL, id="many envs"),
        pytest.param(stages(), {"secrets": LARGE}, LARGE, id="secrets"),
        pytest.param(stages("run: work\nsecrets: {V0: null}"), {}, {"V0": LARGE["V0"]}, id="a stored secret"),
        pytest.param(
            stages("run: work\nenvs: {V#: *a}", f"run: work\nenvs: {{V0: &a a{LARGE['V0']}}}"),
            {},
            {"V0": "a" + LARGE["V0"]},
            id="an alias",
        ),
    ],
)
def test_what_every_stage_gets_is_held_once(world, yaml, flags, given):
    agent = world.join("a")
    set_secret(world.admin, "V0", LARGE["V0"])
    agent.end(world.submit())  # Warm up, so that one-time imports are not counted.
    before, size = stored_bytes(), len(json.dumps(given)) + len(yaml)
    job_id, peak = peak_of(lambda: world.submit(yaml, **flags))
    assert stored_bytes() - before < 3 * size + STAGES * 500
    assert peak < 15 * size + 1.5 * MB
    assert (agent.running[0].env | agent.running[0].secrets).items() >= given.items()
    agent.end(exit_code=1)
    before = stored_bytes()
    retry(world.admin, [job_id])
    assert stored_bytes() - before < 3 * size + STAGES * 500


def test_each_stage_gets_its_own_values_and_the_shared_ones(world):
    agent = world.join("a")
    text = "---\n".join(f"run: work\nenvs: {{OWN: e{n}, ALL: old}}\nsecrets: {{MINE: s{n}}}\n" for n in range(3))
    world.submit(text, envs={"ALL": "flag"}, secrets={"KEY": "hush"})
    for stage in range(3):
        [node] = agent.running
        assert (node.env["OWN"], node.env["ALL"]) == (f"e{stage}", "flag")
        assert (node.secrets["MINE"], node.secrets["KEY"]) == (f"s{stage}", "hush")
        agent.end()


def test_a_spec_with_a_copy_for_each_stage_still_opens(world):
    """Earlier versions stored specs in this form."""
    job_id = submit(world.admin, Launch(stages(), overrides=Overrides(envs=SMALL))).job_ids[0]
    Submission.objects.update(spec_json=to_json(Submission.objects.get().spec))
    assert world.join("a").running[0].env.items() >= SMALL.items()
    assert len(world.job(job_id)["tasks"]) == STAGES


@pytest.mark.parametrize(
    ("yaml", "flags", "problem"),
    [
        pytest.param(
            "config: {skyweb: {sweep: {" + ", ".join(f"S{n}: 1..50000" for n in range(20)) + "}}}",
            {},
            "takes the sweep to",
            id="ranges",
        ),
        pytest.param(stages("config: {skyweb: {sweep: {S: 1..20000}}}"), {}, None, id="a sweep in each stage"),
        pytest.param(
            f"resources:\n  accelerators: {ALTERNATIVES}\n  image_id: {{"
            + ", ".join(f"r{n}: {'a' * 4000}" for n in range(25))
            + "}",
            {},
            "come to over",
            id="defaults of alternatives",
        ),
        pytest.param(
            stages("file_mounts: {" + ", ".join(f"~/$A/{n}: $A/#/{n}" for n in range(100)) + "}"),
            {"envs": {"A": "a" * 4000}},
            "come to over",
            id="variables in paths",
        ),
        pytest.param(stages(), {"envs": {f"V{n}": "" for n in range(7000)}}, "variables in all", id="countless envs"),
    ],
)
def test_a_small_file_does_not_expand_without_bound(yaml, flags, problem):
    def read():
        try:
            parse(yaml, overrides=Overrides(**flags))
        except SpecError as error:
            return str(error)

    said, peak = peak_of(read)
    assert peak < 20 * MB
    assert problem in said if problem else said is None
