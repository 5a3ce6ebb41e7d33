import os

import pytest

from skyweb.agent.connection import monitoring
from skyweb.agent.system import cgroups, machine
from skyweb.agent.system.folder import CannotStart, Record
from skyweb.protocol import Gpu, Observation, Phase

H100, L4, GB10 = Gpu(0, "NVIDIA H100 80GB HBM3", 79.65), Gpu(1, "NVIDIA L4", 22.49), Gpu(2, "NVIDIA GB10", None)
NVIDIA_SMI = """#!/bin/sh
[ "$2" = --format=csv,noheader,nounits ] || exit 2
case $1 in
--query-gpu=index,uuid,name,memory.total)
    echo '0, GPU-aaaa-0, NVIDIA H100 80GB HBM3, 81559'
    echo '1, GPU-bbbb-1, NVIDIA L4, 23034'
    echo '2, GPU-cccc-2, NVIDIA GB10, [N/A]';;
--query-gpu=index,utilization.gpu,memory.used)
    printf '0, 100, 2048\\n1, 50, 1024\\n2, [N/A], [N/A]\\n';;
esac
"""


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text(NVIDIA_SMI)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return program


@pytest.mark.parametrize(
    ("visible", "found"),
    [(None, [H100, L4, GB10]), ("", []), ("2, 0", [GB10, H100]), ("GPU-bb", [L4]), ("0,-1,1", [H100]), ("GPU-", [])],
)
def test_the_agent_offers_the_gpus_that_it_may_see(nvidia_smi, monkeypatch, visible, found):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.gpus(None, None) == found


def test_indexes_pick_among_the_gpus_and_must_exist(nvidia_smi):
    assert machine.gpus(None, [1]) == [L4]
    with pytest.raises(CannotStart, match="GPU 7"):
        machine.gpus(None, [7])
    with pytest.raises(CannotStart, match="names 2 GPUs"):
        machine.gpus(["L4", "L4"], [0])


def test_a_broken_or_missing_driver_means_no_gpus(nvidia_smi, caplog):
    nvidia_smi.write_text("#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert machine.gpus(None, None) == []
    assert "version mismatch" in caplog.text
    nvidia_smi.unlink()
    assert machine.gpus(None, None) == []


def test_a_sample_covers_the_gpus_of_its_own_job(nvidia_smi):
    records = [Record(Observation(1, Phase.RUNNING), "", gpus, os.getpid()) for gpus in ([0, 1], [2], [])]
    samples = monitoring.Sampler().measure(records)
    assert [(sample.gpu_use, sample.gpu_memory) for sample in samples] == [(75, 3), (None, None), (None, None)]
    assert [(gpu.index, gpu.use, gpu.memory) for gpu in samples[0].gpus] == [(0, 100, 2), (1, 50, 1)]


@pytest.mark.parametrize(
    ("kind", "membership", "files"),
    [
        ("cgroup2", "0:", {"cpu.max": "50000 100000", "memory.max": "268435456", "job/cpu.max": "max 100000"}),
        (
            "cgroup",
            "3:cpu,memory",
            {
                "cpu.cfs_quota_us": "50000",
                "cpu.cfs_period_us": "100000",
                "job/cpu.cfs_quota_us": "-1",
                "job/cpu.cfs_period_us": "100000",
                "job/memory.limit_in_bytes": "268435456",
            },
        ),
    ],
)
def test_a_container_offers_its_own_limits(tmp_path, kind, membership, files):
    (tmp_path / "groups/job").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(f"{membership}:/pod/job\n")
    (tmp_path / "mountinfo").write_text(
        f"30 25 0:26 /pod {tmp_path}/groups rw shared:4 - {kind} cgroup rw,cpu,memory\n"
    )
    for name, text in {"cgroup.procs": "", "job/cgroup.procs": "", **files}.items():
        (tmp_path / "groups" / name).write_text(text + "\n")
    groups = cgroups.own_groups(tmp_path)
    assert (machine.cpus(groups), machine.memory(groups)) == (0.5, 0.25)
