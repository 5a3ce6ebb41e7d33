"""Real processes with JSON logs, watched by a real Prometheus."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import yaml

from tests.agent.system.test_machine import NVIDIA_SMI
from tests.support.harness import BIN, eventually
from tests.support.ports import free_port

pytestmark = pytest.mark.slow
DEPLOY = Path(__file__).parents[2] / "deploy"
FAILURES = """
import logging, threading, warnings
import django
django.setup()
logging.getLogger("jobs").warning("two\\nlines")
warnings.warn("careful")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start(), thread.join()
raise KeyError("the end")
"""


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")
def test_prometheus_scrapes_a_server_and_sees_its_scheduler_die(deployment):
    def query(expression):
        reply = http.get(f"http://{address}/api/v1/query", params={"query": expression})
        return [float(one["value"][1]) for one in reply.json()["data"]["result"]] if reply.ok else []

    folder, address, http = deployment.folder, f"127.0.0.1:{free_port()}", requests.Session()
    http.trust_env = False
    (folder / "nvidia-smi").write_text(NVIDIA_SMI)
    (folder / "nvidia-smi").chmod(0o755)
    deployment.env |= {"PATH": f"{folder}:{deployment.env['PATH']}", "SKYWEB_LOG_FORMAT": "json"}
    deployment.apart().agent("rig", "--gpus=L4:2")
    deployment.launch("resources: {accelerators: 'L4:2'}\nrun: sleep 600")
    deployment.api("POST", "/users", {"username": "prometheus", "role": "viewer", "service_account": True})
    token = deployment.api("POST", "/tokens", {"name": "scrape", "user": "prometheus"})["token"]

    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    target = [{"targets": [f"{deployment.host}:{deployment.port}"]}]
    config["scrape_configs"][0] |= {"scheme": "http", "scrape_interval": "1s", "static_configs": target}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "skyweb.token").write_text(token + "\n")
    shutil.copy(DEPLOY / "prometheus-alerts.yml", folder)
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    deployment.spawn("prometheus", "prometheus", *flags)
    eventually(lambda: "Server is ready" in deployment.output("prometheus"))
    eventually(lambda: sorted(query("skyweb_gpu_utilization_ratio")) == [0.5, 1], pause=0.3)
    eventually(lambda: query("skyweb_job_wait_seconds_count") == query("skyweb_scheduler_alive") == [1], pause=0.3)
    deployment.kill("scheduler")

    text = http.get(f"{deployment.url}/metrics", headers={"Authorization": f"Bearer {token}"}).text
    for name in re.findall(r"skyweb_\w+", (DEPLOY / "prometheus-alerts.yml").read_text()):
        assert f"\n{name}" in text
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")

    # A web process that no worker talks to reports the same metrics, and logs its requests as JSON.
    port = free_port()
    deployment.spawn("second", BIN / "daphne", "-b", deployment.host, "-p", port, "skyweb.asgi:application")
    eventually(lambda: listens(deployment.processes["second"].pid, port))
    other = http.get(f"http://{deployment.host}:{port}/metrics", headers={"Authorization": f"Bearer {token}"}).text
    differing = set(other.splitlines()) ^ set(text.splitlines())
    assert {line for line in differing if not re.search("scheduler_alive|disk_free_bytes", line)} == set()
    eventually(lambda: "/metrics 200" in deployment.output("second"))
    assert {json.loads(line)["logger"] for line in deployment.output("second").splitlines()[1:]} == {"daphne.access"}

    eventually(lambda: query("skyweb_scheduler_alive") == [0], pause=0.3)
    assert deployment.api("GET", "/health")["scheduler"] == "down"


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_each_alert_fires_in_trouble_and_none_before(tmp_path):
    def firing(at, count):
        expression = 'count(ALERTS{alertstate="firing"}) or vector(0)'
        return {"expr": expression, "eval_time": at, "exp_samples": [{"labels": "{}", "value": count}]}

    series = {  # One value per minute: healthy for 70 minutes, and then unhealthy.
        'up{job="skyweb"}': "1x70 0x70",
        "skyweb_scheduler_alive": "1x70 0x70",
        'skyweb_scheduler_pass_seconds_bucket{le="2.0"}': "0+60x70 4250+50x70",
        'skyweb_scheduler_pass_seconds_bucket{le="10.0"}': "0+60x141",
        'skyweb_scheduler_pass_seconds_bucket{le="+Inf"}': "0+60x141",
        'skyweb_workers{status="READY"}': "2x141",
        'skyweb_workers{status="LOST"}': "_x70 1x70",
        "skyweb_longest_wait_seconds": "10000+60x141",
        "skyweb_gpu_utilization_ratio": "0.9x70 0x70",
        "skyweb_disk_free_bytes": "1e11x70 1e9x70",
    }
    rules = DEPLOY / "prometheus-alerts.yml"
    test = {"interval": "1m", "input_series": [{"series": name, "values": values} for name, values in series.items()]}
    test["promql_expr_test"] = [firing("69m", 0), firing("139m", rules.read_text().count("- alert:"))]
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(rules)], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


def listens(pid, port):
    return f":{port:04X} 00000000:0000 0A" in Path(f"/proc/{pid}/net/tcp").read_text()


def test_all_that_a_failing_process_prints_is_json(deployment):
    env = deployment.env | {"SKYWEB_LOG_FORMAT": " JSON", "DJANGO_SETTINGS_MODULE": "skyweb.settings"}
    ended = subprocess.run([sys.executable, "-c", FAILURES], env=env, capture_output=True, text=True)
    plain, warning, thread, end = map(json.loads, ended.stderr.splitlines())
    assert (plain["level"], plain["logger"], plain["message"]) == ("WARNING", "jobs", "two\nlines")
    assert "careful" in warning["message"] and "ZeroDivisionError" in thread["traceback"]
    assert (ended.returncode, end["traceback"].splitlines()[-1]) == (1, "KeyError: 'the end'")
