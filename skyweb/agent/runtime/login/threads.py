"""Sizes the thread pools of a job's libraries for its CPUs. Each would otherwise size itself for the whole machine."""

import re

from skyweb.agent.system.settings import WorkerSettings
from skyweb.protocol import Assignment

# MKL, OpenBLAS, BLIS, numexpr and PyTorch follow OMP_NUM_THREADS unless their own variable is set. Those stay unset, so
# that a script that exports OMP_NUM_THREADS changes them all.
OVERRIDING = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_PER_PROCESS = ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_PER_JOB = ("RAYON_NUM_THREADS", "POLARS_MAX_THREADS", "LOKY_MAX_CPU_COUNT", "TF_NUM_INTRAOP_THREADS")
_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(run|launch)|accelerate +launch|deepspeed +[-\\]|mpirun|mpiexec")


def variables(settings: WorkerSettings, assignment: Assignment, commands: str) -> dict[str, str]:
    """The agent's own OMP_NUM_THREADS is the most that a process gets."""
    if not (cpus := assignment.cpus or settings.cpus):
        return {}
    threads = per_process = max(1, int(cpus))
    # A launcher starts a process for each GPU. torchrun gives each one thread, but only if OMP_NUM_THREADS is unset.
    if threads > 1 and _LAUNCHER.search(commands):
        per_process = max(1, threads // len(assignment.gpus)) if assignment.gpus else 1
    if (most := settings.environment.get("OMP_NUM_THREADS", "")).isdecimal():
        per_process = min(per_process, int(most) or 1)
    return dict.fromkeys(_PER_PROCESS, str(per_process)) | dict.fromkeys(_PER_JOB, str(threads))
