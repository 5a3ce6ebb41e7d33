"""The Kubernetes and Slurm providers without a cluster: validation, and states that the test beds cannot produce."""

import json
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pools.providers.base import Fault, NoPlace, Offer, Order, ProviderError, Stock
from pools.providers.clusters import room_for
from pools.providers.kubernetes.pods import read_status, worker_pod
from pools.providers.kubernetes.provider import KubernetesProvider
from pools.providers.slurm.provider import SlurmProvider
from skyweb.base.errors import Refused
from skyweb.spec.values import Accelerator, Resources, TaskSpec

KUBECONFIG = "current-context: a/b\ncontexts: [{name: a/b, context: {namespace: team}}]"
ADMINS = {"spec": {"nodeSelector": {"team": "ml"}, "volumes": [{"name": "data", "hostPath": {"path": "/data"}}]}}


def kubernetes(stock=None, **options):
    return KubernetesProvider("kubernetes/lab", KubernetesProvider.clean({"kubeconfig": KUBECONFIG, **options}), stock)


def slurm(stock=None, **options):
    return SlurmProvider("slurm/hpc", SlurmProvider.clean(options), stock)


def with_spec(**spec):
    return TaskSpec("t", provider_config={"kubernetes": {"pod_config": {"spec": spec}}})


def listing(provider, monkeypatch, reply):
    monkeypatch.setattr(provider, "_call", lambda *_, **__: reply)
    return provider


def test_a_pin_names_the_infra_or_its_context():
    assert [kubernetes().within(pin) for pin in ("lab", "a/b", "", "other")] == ["", "", "", None]
    assert kubernetes().options["namespace"] == "team"


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (kubernetes, {"kubeconfig": "token: [hunter2"}, "no kubeconfig"),
        (kubernetes, {"context": "c"}, "no context 'c'"),
        (kubernetes, {"namespace": "../x"}, "namespace"),
        (slurm, {"host": "-oProxyCommand=x"}, "not a host name"),
        (slurm, {"identity_file": "/etc/hostname"}, "name the login node"),
        (slurm, {"allow_sbatch_option": ["wrap"]}, "remove wrap"),
    ],
)
def test_bad_options_are_refused(make, options, words):
    with pytest.raises(Refused, match=words) as refusal:
        make(**options)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"serviceAccountName": "admin"}, "spec.serviceAccountName"),
        ({"volumes": [{"name": "a", "hostPath": {}}]}, "spec.volumes.hostPath"),
        ({"containers": [{"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "x"}}}]}]}, "env.valueFrom"),
        ({"containers": [{"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}]}, "NVIDIA_VISIBLE_DEVICES"),
        ({"containers": [{}, {"image": "sidecar"}]}, "spec.containers"),
        ({"volumes": [{"name": "data"}], "containers": [{"volumeMounts": [{"name": "data"}]}]}, "it mounts data"),
        ({"containers": {"name": "a"}}, "are lists"),
        ({"volumes": [{"name": ["a"]}]}, "are lists"),
    ],
)
def test_pod_config_stays_within_what_is_allowed(spec, words):
    with pytest.raises(Refused, match=words):
        kubernetes(pod_config=ADMINS).offers(Resources(), with_spec(**spec))


def test_an_admin_allows_more_and_has_the_last_word():
    shm = [{"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}]
    more = {"volumes": [{"name": "shm", "emptyDir": {}}], "containers": shm, "tolerations": [{"key": "spot"}]}
    task = with_spec(nodeSelector={"team": "other", "rack": "b"}, **more)
    assert kubernetes(allow_pod_config=["spec.tolerations"]).offers(Resources(), task)
    order = Order("w", "", {}, task=task, offer=Offer(room_for(Resources(), "", [])))
    spec = worker_pod(order, "https://s", "image", "image", ADMINS)["spec"]
    assert (spec["nodeSelector"], spec["tolerations"]) == ({"team": "ml", "rack": "b"}, [{"key": "spot"}])
    [worker] = spec["containers"]
    assert [mount["name"] for mount in worker["volumeMounts"] if mount["mountPath"] == "/dev/shm"] == ["shm"]


@pytest.mark.parametrize(("or_more", "limits"), [(False, {"memory": "16640Mi"}), (True, {})])
def test_a_pods_memory_is_limited_unless_more_was_allowed(or_more, limits):
    resources = Resources(memory=16, memory_or_more=or_more)
    order = Order("w", "", {}, (resources,), offer=Offer(room_for(resources, "", [])))
    [worker] = worker_pod(order, "https://s", "image", "image", {})["spec"]["containers"]
    assert worker["resources"]["limits"] == limits


@pytest.mark.parametrize("make", [kubernetes, slurm])
def test_gpus_that_could_not_be_counted_are_not_said_to_be_absent(make):
    for stock, words in ((None, "not known yet"), ([], "it has none")):
        with pytest.raises(Refused, match=words):
            make(stock).offers(Resources(accelerator=Accelerator("L4")), TaskSpec("t"))


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (429, b"Too many requests, please try again later.", "is throttling"),
        (410, b'{"message": "The provided continue parameter is too old"}', "answered 410: The provided"),
        (502, b"<html>Bad Gateway</html>", "answered 502"),
        (200, b"<html>Sign in</html>", "not from Kubernetes"),
    ],
)
def test_a_list_whose_second_page_fails_is_an_error_and_not_a_short_list(status, body, words):
    replies = [(200, json.dumps({"items": [], "metadata": {"continue": "more"}}).encode()), (status, body)]

    class ApiServer(BaseHTTPRequestHandler):
        def do_GET(self):
            code, content = replies.pop(0)
            self.send_response(code)
            self.send_header("Retry-After", "600")
            self.end_headers()
            self.wfile.write(content)

    with HTTPServer(("127.0.0.1", 0), ApiServer) as server:
        threading.Thread(target=lambda: [server.handle_request() for _ in range(2)], daemon=True).start()
        cluster = {"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
        config = {"contexts": [{"name": "a", "context": {"cluster": "a"}}], "clusters": [cluster]}
        with pytest.raises(ProviderError, match=words) as error:
            kubernetes(kubeconfig=json.dumps(config), context="a").machines("", "w")
    assert not error.value.fault and not replies


def test_a_node_must_hold_the_agent_too():
    provider = kubernetes([Stock("node", 4, 4, 16, 16)])
    assert provider.offers(Resources(memory=15.75), TaskSpec("t"))
    with pytest.raises(Refused, match="No node"):
        provider.offers(Resources(memory=15.9), TaskSpec("t"))


def test_gpus_of_groups_that_scale_from_zero_are_offered():
    provider, wanted = (
        kubernetes([], gpu_nodes={"H100": {"pool": "big"}}),
        Resources(accelerator=Accelerator("h100", 8)),
    )
    [offer] = provider.offers(wanted, TaskSpec("t"))
    plan = provider.survey(Order("w", "", {}, offer=offer))
    assert plan == {"gpu_nodes": {"pool": "big"}, "gpu_resource": "nvidia.com/gpu"}


@pytest.mark.parametrize(
    ("status", "state", "fault", "words"),
    [
        ({}, {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}, Fault.OUT_OF_MEMORY, "out of memory"),
        ({"reason": "Evicted", "message": "storage exceeded"}, {}, "", "storage exceeded"),
        ({}, {"terminated": {"exitCode": 128, "reason": "StartError", "message": "no sh"}}, Fault.FATAL, "no sh"),
        ({"phase": "Pending"}, {"waiting": {"reason": "ErrImagePull", "message": "code = NotFound"}}, Fault.FATAL, "i"),
        ({"phase": "Pending"}, {}, "", "provision_timeout of 5 s"),
    ],
)
def test_a_pod_that_will_not_run_says_why(status, state, fault, words):
    metadata = {"creationTimestamp": "2020-01-01T00:00:00Z", "annotations": {"skyweb/provision-timeout": "5"}}
    status = {"phase": "Failed", "containerStatuses": [{"image": "i", "state": state}], **status}
    machine = read_status({"metadata": metadata, "status": status})
    assert (machine.running, machine.fault) == (False, fault) and words in machine.why


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"qos": "high"}, "Remove qos"),
        ({"--job_name": "x"}, "remove job-name"),
        ({"tim": "1"}, "Remove tim"),
        ({"comment": "a\n#SBATCH --array=1-9"}, "one line"),
        ({"time": ["1"]}, "one value"),
        ({"comment": True}, "give it a value"),
        ({"time": 14400}, "quotes"),
        ("--time=1", "must be a mapping"),
    ],
)
def test_sbatch_options_stay_within_what_is_allowed(options, words):
    with pytest.raises(Refused, match=words):
        slurm().offers(Resources(), TaskSpec("t", provider_config={"slurm": {"sbatch_options": options}}))


@pytest.mark.parametrize(
    ("complaint", "waits", "fault"),
    [
        ("sbatch: error: QOSMaxSubmitJobPerUserLimit\nsbatch: error: Job violates accounting/QOS policy", True, ""),
        ("sbatch: error: AssocGrpSubmitJobsLimit\nsbatch: error: Job violates accounting/QOS policy", True, ""),
        ("sbatch: error: QOSMaxGRESPerJob\nsbatch: error: Job violates accounting/QOS policy", False, Fault.FATAL),
        ("sbatch: error: Invalid authentication credential", False, ""),
        ("The site's wrapper says no", False, ""),
    ],
)
def test_only_a_wrong_request_is_given_up(monkeypatch, complaint, waits, fault):
    provider = listing(slurm(server_url="https://s"), monkeypatch, complaint)
    with pytest.raises(ProviderError, match=complaint[-15:]) as error:
        provider.create(Order("w", "", {}, offer=Offer(room_for(Resources(), "", []))), "token")
    assert (isinstance(error.value, NoPlace), error.value.fault) == (waits, fault)


def test_partitions_with_the_gpu_are_offered_and_free_ones_first():
    stock = [
        Stock(name, 8, 8, 8, 8, gpu, 4, free) for name, gpu, free in [("a", "a40", 0), ("b", "l4", 4), ("c", "a40", 1)]
    ]
    offers = slurm(stock).offers(Resources(accelerator=Accelerator("A40")), TaskSpec("t"))
    assert [offer.place for offer in offers] == ["c", "a"]


def test_a_partition_sums_its_nodes_and_those_that_are_down_have_nothing_free(monkeypatch):
    rows = [
        "cpu idle 0/4/0/4 1024 0 (null) gpu:0",
        "gpu* mixed 2/6/0/8 4096 1024 gpu:a100:4(S:0,1),shard:8 gpu:a100:2(IDX:0,3),shard:1",
        "gpu* drained 0/0/8/8 4096 0 gpu:a100:4 gpu:a100:0(IDX:N/A)",
        "old mixed 1/1/0/2 1024 0 gpu:2 gpu:(null):1(IDX:0)",
    ]
    assert listing(slurm(gpu_name="T4"), monkeypatch, [row.split() for row in rows]).take_stock() == [
        Stock("gpu", 16, 6, 8, 3, "a100", 8, 2, nodes=2),
        Stock("cpu", 4, 4, 1, 1),
        Stock("old", 2, 1, 1, 1, "T4", 2, 1),
    ]


def test_slurms_states_and_time_limits_are_read(monkeypatch, settings):
    settings.STOP_GRACE = 30
    states = ["OUT_OF_MEMORY", "PREEMPTED", "RUNNING"]
    reply = {f"w{number}": (state, "None", "2-00:00:00", "4000000000", "") for number, state in enumerate(states)}
    starved, preempted, running = listing(slurm(), monkeypatch, reply).machines("", "w").values()
    assert (starved.fault, preempted.fault, running.running) == (Fault.OUT_OF_MEMORY, Fault.PREEMPTED, True)
    assert running.evict_at - running.drain_at == timedelta(minutes=30, seconds=-40)
    assert running.evict_at.timestamp() == 4000000000 - 40
