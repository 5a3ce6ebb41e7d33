"""A second launch starts from the first one's environments, and gives the first one's result."""

import io
import itertools
import os
import subprocess
import zipfile

import pytest

from skyweb.agent.runtime.environments import probes
from skyweb.protocol import Cause, Phase, Want
from tests.agent.conftest import serving

OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "wheels", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
_owners = itertools.count(1)


def wheel(name, version=1, text="", requires=()):
    files = {
        f"{name}/__init__.py": f"def main(): print({text or name!r})\n",
        f"{name}-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {one}\n" for one in requires),
        f"{name}-{version}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}-{version}.dist-info/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{name}-{version}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, content in files.items():
            archive.writestr(zipfile.ZipInfo(path), content)
    return {f"wheels/{name}-{version}-py3-none-any.whl": packed.getvalue()}


WHEELS = wheel("alpha") | wheel("beta") | wheel("alpha", 0, "old")


class User:
    def __init__(self, worker):
        self.worker, self.owner = worker, f"user{next(_owners)}"

    def submit(self, setup, run, files=(), env=(), **fields):
        mounts = [self.worker.upload(WHEELS | dict(files))]
        fields |= {"owner": self.owner, "env": OFFLINE | dict(env), "lineage": f"job{next(_owners)}"}
        return self.worker.submit(f"echo; echo RUN; {run}", setup=setup, mounts=mounts, **fields)

    def launch(self, *arguments, **fields):
        """Returns what became of the environments, and what `run` printed."""
        job = self.submit(*arguments, **fields)
        self.worker.wait_for(lambda: job not in self.worker.wanted, 170)
        self.end, self.log = self.worker.seen[job], self.worker.log(job)
        assert self.end.succeeded or self.end.cause == Cause.OUTDATED, self.log
        return self.end.startup.environments.split(" ")[0], self.log.partition("\nRUN\n")[2]


@pytest.fixture
def user(worker):
    return User(worker)


@pytest.fixture(scope="module")
def copying_worker(tmp_path_factory):
    """It has neither overlays nor fixed paths."""
    with serving(tmp_path_factory.mktemp("copying")) as worker:
        yield worker.start("--sandbox=landlock")


@pytest.mark.slow
def test_a_second_launch_has_the_packages_and_nothing_else_that_the_first_did(user):
    setup = "mkdir made$SKYPILOT_TASK_ID ~/made $SKYWEB_VENV.d && pip install alpha"
    run = 'alpha; cd $SKYWEB_VENV/lib/*/*; ls alpha/*.py; echo "print(1)" >>alpha/__init__.py; touch alpha/run.py'
    assert user.launch(setup, run) == ("Built", "alpha\nalpha/__init__.py\n")
    assert user.end.startup.setup > 0 < user.end.startup.saving
    for edit in "12":
        files = dict.fromkeys(("train.py", "env.yaml", "wandb/run/requirements.txt"), edit)
        assert user.launch(setup, run, files, {"SKYPILOT_TASK_ID": edit}) == ("Reused", "alpha\nalpha/__init__.py\n")
        assert "Requirement already satisfied: alpha" in user.log


@pytest.mark.slow
def test_only_an_identical_setup_of_the_same_user_reuses(user, worker):
    setup, run, files = (
        "pip install -r needs",
        "alpha; command -v beta >/dev/null && beta; : $RATE",
        {"needs": "alpha\nbeta"},
    )
    assert user.launch(setup, run, files, {"RATE": "1"}) == ("Built", "alpha\nbeta\n")
    assert user.launch(setup, run, files, {"RATE": "2", "SKYPILOT_TASK_ID": "2"}) == ("Reused", "alpha\nbeta\n")
    assert user.launch(setup, run, {"needs": "alpha"}) == ("Built", "alpha\n")
    assert user.launch(setup, run, files, {"BUILD_FLAG": "1"})[0] == "Built"
    assert user.launch(setup, run, files | wheel("alpha", text="rebuilt")) == ("Built", "rebuilt\nbeta\n")
    assert user.launch(setup, run, files, no_cache=True)[0] == "Built"
    assert User(worker).launch(setup, run, files)[0] == "Built"


@pytest.mark.slow
def test_a_package_that_is_local_or_was_edited_is_installed_each_time(user):
    setup = """cp loc*.zip own-1-py3-none-any.whl; pip install ./own-*.whl beta
    echo "print('patched')" >>$(echo $SKYWEB_VENV/lib/*/*/beta/__init__.py)"""

    def launch(text, requires):
        [local] = wheel("own", text=text, requires=requires).values()
        return user.launch(setup, "own; beta; alpha 2>&- || :", {"local.zip": local})

    assert launch("first", ["alpha"]) == ("Built", "first\npatched\nbeta\nalpha\n")
    assert launch("second", ["alpha"]) == ("Reused", "second\npatched\nbeta\nalpha\n")
    launch("third", [])
    assert (user.end.cause, "RUN" in user.log) == (Cause.OUTDATED, False)
    assert launch("third", [])[1] == "third\npatched\nbeta\n"


@pytest.mark.slow
@pytest.mark.parametrize("which", ["worker", "copying_worker"])
def test_a_virtualenv_in_a_clone_appears_only_when_it_is_created(request, which):
    user = User(request.getfixturevalue(which))
    setup = """set -e; git init -q origin; git clone -q origin clone 2>/dev/null
    [ -d clone/.venv ] || { python -m venv --without-pip clone/.venv; echo fetched >data; }
    pip --python clone/.venv/bin/python install beta; pip install alpha"""
    run = (
        "cat data; alpha; . clone/.venv/bin/activate; beta; python -c 'import beta'; ls $VIRTUAL_ENV/pyvenv.cfg | wc -l"
    )
    assert user.launch(setup, run) == ("Built", "fetched\nalpha\nbeta\n1\n")
    user.worker.wait_for(lambda: not (user.worker.jobs / str(user.end.id)).exists())
    assert user.launch(setup, run) == ("Reused", "fetched\nalpha\nbeta\n1\n")
    assert "~/sky_workdir/clone/.venv is a copy" in user.log and user.log.count("already satisfied") == 2


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_conda_environment_appears_only_when_it_is_created(user):
    setup = """set -e
    conda activate x 2>/dev/null || { conda env create -qf environment.yml; conda activate x; echo fetched >data; }
    mkdir $CONDA_PREFIX/own; pip install alpha; uv venv -q; uv pip install -p .venv --no-index beta"""
    files = {"environment.yml": "name: x\ndependencies: [python=3.12, pip]"}
    run = "conda activate x; cat data; alpha; .venv/bin/beta; python -c 'import sys; print(sys.prefix)'"
    printed = "fetched\nalpha\nbeta\n/skyweb/home/miniconda3/envs/x\n"
    variables = {"UV_FIND_LINKS": "wheels", "PIP_NO_INDEX": "0", "UV_PYTHON_DOWNLOADS": "never"}
    assert user.launch(setup, run, files, variables) == ("Built", printed)
    assert user.launch(setup, run, files, variables) == ("Reused", printed)
    assert user.log.count("is a copy from an earlier launch") == 2 and "already satisfied: alpha" in user.log


@pytest.mark.slow
def test_a_list_outside_the_workdir_is_checked_or_else_its_packages_are_not_saved(user):
    setup = "cp *.src ~/base.txt; echo '-r base.txt' >~/requirements.txt; cd; pip install -r requirements.txt"
    variables = {"PIP_FIND_LINKS": "sky_workdir/wheels"}
    assert user.launch(setup, "beta", {"list.src": "beta"}, variables) == ("Built", "beta\n")
    user.launch(setup, "", {"list.src": "alpha"}, variables)
    assert user.end.cause == Cause.OUTDATED
    setup = "cp *.src ~/dev.txt; cd; pip install -r dev.txt"
    assert user.launch(setup, "beta", {"list.src": "beta"}, variables) == ("Built,", "beta\n")
    assert "beta comes from a list" in user.end.startup.environments


@pytest.mark.slow
def test_a_setup_that_tests_for_a_program_is_built_each_time(user):
    setup = "command -v alpha || { pip install alpha; echo fetched >data; }"
    assert [user.launch(setup, "cat data") for _ in "12"] == [("Built,", "fetched\n")] * 2
    assert "tests for alpha" in user.end.startup.environments


@pytest.mark.slow
def test_a_job_in_a_pool_gets_back_what_it_added_to_the_pools_packages(new_worker):
    user = User(new_worker.start())
    mounts = [new_worker.upload(WHEELS, "~/pool")]
    pool = {"home": "worker", "prepares_home": True, "want": Want.SETUP, "mounts": mounts, "env": OFFLINE}
    new_worker.reaches(new_worker.submit(setup="cd ~/pool; pip install alpha==0 beta", **pool), Phase.READY)
    run = "alpha; beta; cd $SKYWEB_VENV/lib/*/*; echo alpha-*; pip cache dir"
    printed = "alpha\nbeta\nalpha-1.dist-info\n/skyweb-tools/cache/pip\n"
    assert user.launch("pip install alpha==1", run, home="worker") == ("Built", printed)
    assert user.launch("pip install alpha==1", run, home="worker") == ("Reused", printed)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_full_disk_or_a_kill_while_saving_leaves_nothing_to_reuse(new_worker):
    new_worker.dir.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,mode=755", "tmpfs", new_worker.dir], check=True)
    try:
        user = User(new_worker.start("--job-user=root"))
        # The script does not name the file, so all these setups are identical. The index is saved last.
        setup = "pip install alpha; . ./f*t"
        new = "$SKYWEB_OUTPUT/../environments/new"
        for fault in ("head -c 50M /dev/zero >~/large", f"mkdir {new}; ln -s /dev/full {new}/index.json"):
            assert user.launch(setup, "alpha", {"fault": fault}) == ("Built,", "alpha\n")
            new_worker.wait_for(lambda: not (new_worker.jobs / str(user.end.id)).exists())
        job = user.submit(setup, "alpha", {"fault": f"mkdir {new}; mkfifo {new}/index.json"})
        new_worker.wait_for(lambda: list(new_worker.jobs.glob(f"{job}/environments/new/.skyweb-venv/bin/alpha")))
        supervisor = new_worker.supervisor_of(job)
        new_worker.kill()
        os.kill(supervisor, 9)
        assert new_worker.start("--job-user=root").reaches(job, Phase.ENDED).cause == Cause.VANISHED
        assert [user.launch(setup, "alpha", {"fault": ""}) for _ in "12"] == [
            ("Built", "alpha\n"),
            ("Reused", "alpha\n"),
        ]
    finally:
        new_worker.stop_all()
        subprocess.run(["umount", "-l", new_worker.dir], check=True)


@pytest.mark.parametrize(
    "setup",
    [
        "python -c 'import torch' || { pip install torch; git clone $REPO; }",
        "if ! python3 -c 'import torch'; then pip install torch; mkdir data; fi",
        "pip show torch\nif [ $? -ne 0 ]; then pip install torch; fi",
        "pip list | grep -q torch && exit 0\npip install torch",
        "have=$(conda list | grep torch)",
        "python -m torch.utils.collect_env ||\n  ./install.sh",
        "python -m build; pip install --find-links dist own",
        "pip install ultralytics\npip uninstall -y opencv-python\npip install opencv-python-headless",
        "conda create -n mine --clone workers",
        "pip install -r https://example.com/requirements.txt",
    ],
)
def test_a_setup_that_could_notice_its_packages_gets_none(setup):
    assert probes.why_not_to_reuse({"": setup})


@pytest.mark.parametrize(
    "setup",
    [
        "conda activate x || { conda create -y -n x; git clone $REPO; }",
        "conda activate x\nif [ $? -ne 0 ]; then conda create -n x python=3.10 -y; fi\npip install vllm",
        "pip install torch; pip uninstall -y numpy 2>&1; pip install 'numpy<2'; pip uninstall -y triton",
        "pip list | grep vllm || pip install vllm",
        "git clone $REPO || true; pip install -e . ; pip list",
        "pip install torch\npython -c 'import torch' || exit 1",
        "# python -c 'import torch' || ./install.sh\npip install torch -f https://example.com/wheels.html",
        "command -v python3 >/dev/null || exit 2; if command -v uv; then uv venv; fi",
    ],
)
def test_the_usual_idioms_do_not_prevent_reuse(setup):
    assert not probes.why_not_to_reuse({"": setup})
    assert not {"python", "python3", "pip", "conda", "uv", "vllm", "activate"} & set(probes.tested_words({"": setup}))
