"""conda, uv and the Ray templates in jobs. The slow tests fetch the real tools."""

import contextlib
import functools
import hashlib
import http.server
import io
import os
import re
import shutil
import sys
import threading
import zipfile
from pathlib import Path

import pytest
import yaml

from skyweb.agent.runtime.tools import job_tools
from skyweb.protocol import Cause
from tests.agent.conftest import serving
from tests.support.stores import IMAGE

EXAMPLES = Path(__file__).parents[3] / "examples"
FILES = Path(job_tools.__file__).with_name("files")
WHEEL = "uv-1.0-py3-none-any.whl"
# It answers the agent's question and `conda activate`, and otherwise prints how it was called.
OWN_CONDA = """#!/bin/sh
root=$(cd "${0%/*}/.." && pwd)
case $1 in
    config) echo "{\\"root_prefix\\": \\"$root\\", \\"envs_dirs\\": [\\"$root/envs\\", \\"$HOME\\"]}" ;;
    shell.posix) echo "export CONDA_PREFIX=$root/envs/$3 PATH=$root/envs/$3/bin:\\$PATH; : \\$UNSET" ;;
    *) echo "own conda $* in ${CONDA_ENVS_PATH%%:*}" ;;
esac
"""
# A server that looks like a Ray worker which has joined the head at its port.
RAYLET = "mkdir raylet; cp $(type -P bash) raylet/raylet; $PWD/raylet/raylet -c 'sleep 600; :' --gcs-address={} x &\n"


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.asked.append(self.path)


@pytest.fixture
def mirror(tmp_path):
    """An index with a stand-in for uv."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=tmp_path)) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as wheel:
            wheel.writestr("uv-1.0.data/scripts/uv", '#!/bin/sh\necho "uv $* for $UV_PYTHON"\n')
        server.wheel = tmp_path / "uv" / WHEEL
        server.wheel.parent.mkdir()
        server.wheel.write_bytes(packed.getvalue())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """It has no tools of its own."""
    with serving(tmp_path_factory.mktemp("worker")) as worker:
        yield worker.start(env={"PATH": "/usr/bin:/bin", "UV_PYTHON_DOWNLOADS": "never", "CONDA_EXE": ""})


@contextlib.contextmanager
def pinned(worker, pattern, replacement):
    pins = worker.jobs / "bin/tools/pins.txt"
    pins.write_text(re.sub(pattern, replacement, pins.read_text(), flags=re.MULTILINE))
    try:
        yield
    finally:
        shutil.copy(FILES / "pins.txt", pins)


@contextlib.contextmanager
def pinned_to(mirror, worker):
    """Yields the variables with which a job fetches the mirror's uv."""
    with pinned(worker, r"^(uv \S+) .*", rf"\1 {WHEEL} {hashlib.sha256(mirror.wheel.read_bytes()).hexdigest()}"):
        yield {"PIP_INDEX_URL": mirror.url, "PIP_EXTRA_INDEX_URL": " ", "PIP_FIND_LINKS": " "}


@pytest.fixture
def stand_in(worker, mirror):
    with pinned_to(mirror, worker) as variables:
        yield variables


@pytest.mark.parametrize(
    ("script", "needs"),
    [
        ("python secondary.py; uvicorn app; . .venv/bin/activate", []),
        (". activate train", ["conda"]),
        ("source ~/miniconda3/bin/activate", ["conda", "conda-path"]),
        ("source $HOME/.local/bin/env; uv sync", ["uv", "uv-path"]),
        ("bash Miniforge3-Linux-$(uname -m).sh -b -p ~/miniconda3; conda list", ["conda"]),
        ("command -v conda || bash Miniconda3-latest-Linux-x86_64.sh -p ~/miniconda3", ["no-conda"]),
    ],
)
def test_a_script_gets_what_it_names(script, needs):
    assert job_tools.needs(script) == needs


def test_a_job_that_calls_no_tool_gets_no_files(worker):
    end, log = worker.run("conda deactivate && ls -A ~ ~/.cache/ | xargs", owner="plain")
    assert (end.exit_code, log.split()[1:3], len(log.split())) == (0, [".cache", "sky_workdir"], 4)


def test_uv_is_fetched_once_for_each_user(worker, mirror, stand_in):
    setup = "source ~/.local/bin/env; ~/.local/bin/uv pip install --system x & uv --version; wait"
    end, log = worker.run("SKYWEB_CREATE=echo uv -q venv x", setup=setup, env=stand_in, owner="ada")
    assert end.succeeded
    assert re.search(r"^uv pip install x for .*/\.skyweb-venv/bin/python3$", log, re.MULTILINE)
    assert log.endswith("/uv -q venv x\n")
    assert worker.run("uvx x", env=stand_in, owner="ada")[1] == "uv tool uvx x for \n"
    assert mirror.asked.count(f"/uv/{WHEEL}") == 1
    assert worker.run("uv", env=stand_in, owner="bob")[0].succeeded
    assert mirror.asked.count(f"/uv/{WHEEL}") == 2


def test_a_file_that_differs_from_its_pin_ends_the_job_and_is_not_kept(worker, mirror, stand_in):
    right = mirror.wheel.read_bytes()
    mirror.wheel.write_bytes(right + b"\0")
    end, log = worker.run("echo ran", setup="(uv sync || true; echo went on); sleep 600", env=stand_in, owner="cy")
    assert (end.cause, end.in_setup) == (Cause.NO_TOOL, True)
    assert f"{mirror.url}/uv/{WHEEL} is not the file that skyweb pins" in end.detail
    assert log == f"[skyweb: fetching uv.]\n[skyweb: {end.detail}.]\n"
    mirror.wheel.write_bytes(right)
    assert worker.run("uv", env=stand_in, owner="cy")[0].succeeded


def test_a_mirror_that_lacks_conda_is_named_without_its_login(worker, mirror):
    variables = {"CONDA_CHANNEL_ALIAS": mirror.url.replace("//", "//ada:sesame@")}
    end, log = worker.run("conda activate x 2>/dev/null || true; echo went on", env=variables, owner="dee")
    assert (end.cause, log) == (Cause.NO_TOOL, "")
    assert re.fullmatch(rf"cannot fetch conda: {mirror.url}/conda-forge/.* 404: .* CONDA_CHANNEL_ALIAS", end.detail)


def test_a_script_can_install_its_own_conda_at_the_usual_path(worker):
    installer = "mkdir ~/miniconda3 ~/miniconda3/bin && printf '#!/bin/sh\\necho mine' >~/miniconda3/bin/conda"
    files = [worker.upload({"Miniconda3.sh": f"{installer} && chmod +x ~/miniconda3/bin/conda"})]
    assert worker.run("conda list", setup="bash Miniconda3.sh", mounts=files)[1] == "mine\n"
    guarded = "command -v conda || bash Miniconda3.sh; ~/miniconda3/bin/conda"
    assert worker.run(guarded, mounts=files)[1] == "mine\n"


@pytest.mark.slow
def test_the_accounts_conda_is_activated_and_the_rest_of_its_home_stays_hidden(new_worker, scratch):
    root = scratch / "miniconda3"
    for name, text in (("bin/conda", OWN_CONDA), ("envs/train/bin/python", "#!/bin/sh\necho train\n")):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)
    (scratch / "key").write_text("secret")
    variables = {"PATH": "/usr/bin:/bin", "CONDA_EXE": f"{root}/bin/conda", "CONDA_CHANNEL_ALIAS": "http://a:b@mirror"}
    worker = new_worker.start(env=variables)
    run = f"bash -euc 'conda activate train; python'; conda create -n x; echo $CONDA_CHANNEL_ALIAS; cat {scratch}/key"
    _, log = worker.run(run, setup="set -eu; conda activate train; python", shared_paths=[])
    assert re.match(r"train\ntrain\nown conda create -n x in .*home/miniconda3/envs\nhttp://mirror\n", log)
    assert "secret" not in log or worker.hellos[0].sandbox == "none"
    end, log = worker.run("conda install -n train x", shared_paths=[])
    assert (end.exit_code, "cannot change it" in log) == (1, True)
    assert "sandbox hides" not in log

    worker.kill()
    (root / ".condarc").write_text("channels: [https://ada:sesame@mirror/private]")
    worker.start(env=variables)
    assert f"{root}/.condarc holds a key" in worker.output.read_text()
    assert worker.run("echo conda $_SKYWEB_OWN_CONDA")[1] == "conda\n"


@pytest.mark.skipif(sys.platform != "linux", reason="copies bash")
def test_a_node_stays_for_the_head_that_its_ray_worker_has_joined(worker, mirror):
    address = mirror.url.removeprefix("http://")
    run = RAYLET.format(address) + "until grep -qa ^/.*raylet/ /proc/$!/cmdline; do :; done; : ray start"
    job = worker.submit(run, run_env={"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.1"})
    worker.prints(job, "this node stays")
    assert job in worker.wanted
    mirror.shutdown()
    mirror.server_close()
    worker.wait_for(lambda: job not in worker.wanted)
    assert worker.seen[job].succeeded


@pytest.mark.skipif(sys.platform != "linux", reason="copies bash")
def test_a_ray_worker_that_ignores_term_does_not_hold_up_the_jobs_end(worker, closed_port):
    start = RAYLET.format(f"127.0.0.1:{closed_port}") + "until grep -qa ^/.*raylet/ /proc/$!/cmdline; do :; done"
    assert worker.run(f"trap '' TERM; {start}; exit 3; ray start", stop_grace=600)[0].exit_code == 3


def test_the_ray_template_gives_ray_the_jobs_share_and_a_token(worker, closed_port):
    ray = 'echo "$@" token=$RAY_AUTH_TOKEN; [ $1 != --version ] || echo " 2.0"'
    files = [worker.upload({"ray": ray, "aiohttp_cors.py": "", "opencensus.py": ""})]
    variables = {"RAY_CMD": "sh ray", "RAY_HEAD_PORT": str(closed_port), "SKYPILOT_NUM_GPUS_PER_NODE": "2"}
    variables |= {"RAY_DASHBOARD_PORT": str(closed_port), "RAY_DASHBOARD_AGENT_LISTEN_PORT": str(closed_port)}
    run = "~/sky_templates/ray/start_cluster && ~/sky_templates/ray/stop_cluster"
    end, log = worker.run(run, mounts=files, env=variables, cpus=1.5, secrets={"SKYWEB_TOKEN": "job-token"})
    assert end.succeeded
    assert {"--head", f"--port={closed_port}", "--num-cpus=2", "--num-gpus=2"} <= set(log.split())
    assert re.search(r"token=[0-9a-f]{64}\n", log)


@pytest.mark.slow
@pytest.mark.xdist_group("containers")
def test_the_worker_fetches_uv_for_an_image_that_may_have_no_python(new_worker, mirror, podman):
    worker = new_worker.start(env=podman.env | {"UV_PYTHON_DOWNLOADS": "never"})
    with pinned_to(mirror, worker) as variables:
        _, log = worker.run("uv $UV_PYTHON_DOWNLOADS; ls ~/sky_templates/ray", image=IMAGE, env=variables)
    assert log == "uv never for \nstart_cluster\nstop_cluster\n"


def run_example(worker, name, more):
    task = yaml.safe_load((EXAMPLES / name).read_text())
    job = worker.submit(f"set -eu\n{task['run']}\n{more}", setup=task["setup"], owner="real")
    worker.wait_for(lambda: job not in worker.wanted, 170)
    assert worker.seen[job].succeeded, worker.log(job)
    return worker.log(job)


@pytest.mark.slow
@pytest.mark.xdist_group("tools")
def test_the_uv_example_runs(worker):
    more = "deactivate; uv pip install --system toolz; python -c 'import toolz'"
    assert "Hello from uv" in run_example(worker, "uv.yaml", more)


@pytest.mark.slow
@pytest.mark.xdist_group("tools")
def test_the_conda_example_runs_and_the_base_keeps_what_pip_installed(worker):
    more = """
    source ~/miniconda3/etc/profile.d/conda.sh; bash -c 'conda deactivate'; conda deactivate
    pip install --quiet tqdm==4.60.0
    source activate base
    python -c 'import sys, tqdm; print("base", sys.prefix, tqdm.__version__)'
    test -z "$(find ~/miniconda3 -type f -links +1)"
    """
    log = run_example(worker, "conda.yaml", more)
    assert re.search(r"Python 3\.10\.\d+ has toolz", log)
    assert re.search(r"base \S+/miniconda3 4\.60\.0", log)


@pytest.mark.slow
@pytest.mark.xdist_group("tools")
@pytest.mark.skipif(os.uname().machine != "x86_64" or sys.platform != "linux", reason="needs the locked platform")
def test_a_package_of_the_base_that_differs_from_its_pin_ends_the_job(worker):
    with pinned(worker, r"^(base \S+ linux-64/bzip2\S+) \w+", rf"\1 {'0' * 64}"):
        end, _ = worker.run("conda --version", owner="real")
    assert end.cause == Cause.NO_TOOL
    assert "bzip2" in end.detail
