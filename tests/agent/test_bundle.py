import ast
import hashlib
import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from skyweb import protocol
from skyweb.agent import bundle
from skyweb.protocol import Phase
from tests.agent.conftest import serving
from tests.skycompat.stock import CACHE
from tests.support.harness import identity

GATED = f"trap 'exit 5' USR1; echo pid {identity()}.; while :; do sleep 0.02; done"


def start_bundle(worker, path, data, python=sys.executable, **popen):
    path.write_bytes(data)
    return worker.start(program=(python, "-IS", path), **popen)  # Without any installed package.


def test_the_bundle_is_the_same_each_time_and_suits_the_oldest_python():
    assert bundle.build.__wrapped__() == bundle.build()
    packed = zipfile.ZipFile(io.BytesIO(bundle.build()))
    assert b"Copyright" in packed.read("websockets/LICENSE")
    for name in packed.namelist():
        if name.endswith(".py"):
            ast.parse(packed.read(name), feature_version=(3, 10))


def test_a_module_of_the_bundle_is_compiled_once(tmp_path):
    (path := tmp_path / "agent.pyz").write_bytes(bundle.build())
    code = """import sys
sys.path.append(sys.argv[1])
sys.addaudithook(lambda event, arguments: event == "compile" and print(arguments[1]))
from skyweb.agent.system import paths
print(paths.__file__)"""
    lines = subprocess.check_output([sys.executable, "-IS", "-c", code, path], text=True).splitlines()
    assert lines[-3:] == [f"{path}/skyweb/agent/system/{name}.py" for name in ("__init__", "paths", "paths")]


@pytest.mark.slow
def test_an_agent_updates_itself_once_without_ending_its_jobs(new_worker, tmp_path):
    worker = start_bundle(new_worker, tmp_path / "old.pyz", b"#!/older\n" + bundle.build())
    job = worker.submit(GATED)
    pid = worker.pid_of(job)
    worker.files[protocol.AGENT_BUNDLE], worker.welcome.bundle_digest = bundle.build(), bundle.digest()
    worker.socket.close()
    worker.wait_for(lambda: len(worker.hellos) == 3)
    (tmp_path / "old.pyz").unlink()
    assert bundle.digest()[:12] in Path(f"/proc/{worker.process.pid}/cmdline").read_text()
    assert worker.run("cat code", mounts=[worker.upload({"code": "new"})])[1] == "new"
    os.kill(pid, signal.SIGUSR1)
    assert worker.reaches(job, Phase.ENDED).exit_code == 5
    assert [request.path for request in worker.requests].count(protocol.AGENT_BUNDLE) == 1


@pytest.mark.slow
def test_an_agent_that_is_refused_for_its_version_keeps_its_jobs_and_updates_itself(new_worker, tmp_path):
    worker = start_bundle(new_worker, tmp_path / "old.pyz", b"#!/older\n" + bundle.build())
    job = worker.submit(GATED)
    pid = worker.pid_of(job)
    worker.files[protocol.AGENT_BUNDLE] = bundle.build()
    welcome, worker.welcome = worker.welcome, protocol.Refusal("Upgrade the agent.", bundle_digest=bundle.digest())
    worker.socket.close()
    worker.wait_for(lambda: worker.output.read_text().count("Upgrade the agent.") == 2)  # Once by each version.
    assert bundle.digest()[:12] in Path(f"/proc/{worker.process.pid}/cmdline").read_text()
    worker.welcome = welcome
    os.kill(pid, signal.SIGUSR1)
    assert worker.reaches(job, Phase.ENDED).exit_code == 5


@pytest.mark.parametrize(("announced", "problem"), [(b"other", "does not match"), (b"broken", "does not run")])
def test_a_bad_update_leaves_the_agent_working(new_worker, tmp_path, announced, problem):
    new_worker.files[protocol.AGENT_BUNDLE] = b"broken"
    new_worker.welcome.bundle_digest = hashlib.sha256(announced).hexdigest()
    worker = start_bundle(new_worker, tmp_path / "agent.pyz", bundle.build())
    worker.wait_for(lambda: problem in worker.output.read_text())
    assert worker.run("echo working")[1] == "working\n"


@pytest.mark.slow
def test_an_ordinary_user_joins_with_the_bundle_and_the_system_python(new_worker):
    """No root, systemd, container engine or inbound port is needed to run a job."""
    if not Path("/usr/bin/python3").exists():
        pytest.skip("needs /usr/bin/python3")
    folder, uid = Path(tempfile.mkdtemp(dir="/tmp")), os.geteuid() or 65534
    identity = {"user": uid, "group": uid, "extra_groups": []} if os.geteuid() == 0 else {}
    try:
        os.chown(folder, uid, -1)
        new_worker.dir = folder / "agent"
        worker = start_bundle(new_worker, folder / "agent.pyz", bundle.build(), "/usr/bin/python3", cwd="/", **identity)
        log = worker.run("python code.py", mounts=[worker.upload({"code.py": "import os; print(os.getuid())"})])[1]
        assert (log, worker.hellos[0].separate_user) == (f"{uid}\n", False)
    finally:
        new_worker.stop_all()
        shutil.rmtree(folder)


def test_a_job_runs_under_condas_python(tmp_path):
    """Conda's Python is built for an old C library, and lacks options that other builds have."""
    if not (python := CACHE / "conda-python/bin/python").exists():
        pytest.skip(f"needs {python}, which .ci/run installs")
    with serving(tmp_path) as worker:
        start_bundle(worker, tmp_path / "agent.pyz", bundle.build(), python)
        seen, log = worker.run("echo ran", setup="echo set up")
        assert (seen.exit_code, log) == (0, "set up\nran\n")
