"""Which line of a failed script's output is its error line. The samples are shortened from real programs' output."""

import pytest

from skyweb.agent.logs.error_line import find
from skyweb.protocol import MAX_ERROR_LINE


def traceback(last, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "t.py", line 4, in <module>', '    fail("error: x")', last]
    return "".join(f"{prefix}{line}\n" for line in lines)


def torchrun(code, cause):
    peer = "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer [127.0.0.1]:45467."
    return f"""{traceback(peer, "[rank0]: ")}\
W0102 11:27:46.317000 30396 torch/distributed/elastic/multiprocessing/api.py:1028] Sending process 30400 closing signal
E0102 11:27:46.350000 30396 torch/elastic/multiprocessing/api.py:1002] failed (exitcode: {code}) local_rank: 1
{traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")}\
============================================================
t.py FAILED
------------------------------------------------------------
Failures:
[1]:
  exitcode  : -15 (pid: 30400)  (SIGTERM)
  error_file: <N/A>
  traceback : Signal 15 (SIGTERM) received by PID 30400
------------------------------------------------------------
Root Cause (first observed failure):
[0]:
  rank      : 1 (local_rank: 1)
  traceback : {cause}
============================================================
"""


NO_TRACEBACK = "To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB."
AT_EXIT = f"""wandb: Synced 5 files
t.py:6: UserWarning: error: leaked semaphores
  warnings.warn("error: leaked semaphores")
Exception ignored in atexit callback: <function <lambda> at 0x7fae455b84a0>
{traceback("ZeroDivisionError: division by zero")}\
[rank0]:[W102 11:27:46.317000 ProcessGroupNCCL.cpp:1496] Warning: destroy_process_group() was not called
"""
PIP_BUILD = """  error: subprocess-exited-with-error
  ╰─> [10 lines of output]
{}      [end of output]
  note: This error originates from a subprocess, and is likely not a problem with pip.
  ERROR: Failed building wheel for c
Failed to build c
ERROR: Could not build wheels for c, which is required to install pyproject.toml-based projects
[notice] A new release of pip is available: 23.2.1 -> 25.0
"""
STEPS = "step 1 loss 0.3\n" * 30
CHAINED = "\nThe above exception was the direct cause of the following exception:\n\n"
CASES = {
    "chained": (traceback("KeyError: 'k'") + CHAINED + traceback("Corrupt: shard 3") + AT_EXIT, "Corrupt: shard 3"),
    "message before noise": ("shard 7 has no rows\n" + AT_EXIT, "shard 7 has no rows"),
    "message on the next line": (traceback("ImportError: ") + "It needs torch.\nSee", "ImportError: It needs torch."),
    "advice after it": (traceback("RuntimeError: CUDA error") + "Kernel errors cannot be", "RuntimeError: CUDA error"),
    "no traceback": ('  File "x", line 1\n    (\n    ^\nSyntaxError: never closed\nbye', "SyntaxError: never closed"),
    "rank": (traceback(OUT_OF_MEMORY, "[rank1]: ") + STEPS + torchrun(1, NO_TRACEBACK), OUT_OF_MEMORY),
    "silent rank": (STEPS + torchrun(3, NO_TRACEBACK), "failed (exitcode: 3) local_rank: 1"),
    "crashed rank": (torchrun(-11, "Signal 11 (SIGSEGV) received by PID 7"), "Signal 11 (SIGSEGV) received by PID 7"),
    "pip": (PIP_BUILD.format(traceback("ImportError: no torch", " " * 6)), "ImportError: no torch"),
    "compiler": (PIP_BUILD.format("      c.c:1:10: fatal error: a.h\n"), "c.c:1:10: fatal error: a.h"),
    "subprocess": ("ls: cannot access x\n" + traceback("subprocess.CalledProcessError: ls"), "ls: cannot access x"),
    "shell": ("/job/7/run.sh: line 1: pyhton: command not found\nbye", "run.sh: line 1: pyhton: command not found"),
    "logger": ("2026-01-02 11:27:46,317 ERROR no rows\ncleaning up\n", "ERROR no rows"),
    "an error that it survived": (traceback("OSError: busy") + STEPS + "shard is empty\n", "shard is empty"),
    "a count of none": ("3 passed, 0 failed\nshard is empty\n", "shard is empty"),
    "skyweb's own lines": ("no rows[skyweb: cannot be renamed]\n[skyweb: error: x]\n", "no rows"),
    "only a bar": (" 60%|██████    | 3/5 [00:00<00:00, 10.76it/s]", ""),
    "controls": ("Error: a\x07b\u202ec\td", "Error: a b c d"),
    "long": ("Error: " + "x" * 5000, "Error: " + "x" * (MAX_ERROR_LINE - 10) + "..."),
    "nothing": ("\n \n", ""),
}


@pytest.mark.parametrize(("output", "line"), CASES.values(), ids=CASES)
def test_the_line_that_says_why(output, line):
    assert find(output) == line


def test_ordinary_output_does_not_explain_a_signal():
    crash = "run.sh: line 1: 30585 Segmentation fault (core dumped) python t.py"
    assert (find(STEPS, was_killed=True), find(STEPS + crash, was_killed=True)) == ("", crash)


@pytest.mark.parametrize(
    ("setup", "run", "line"),
    [
        ("echo 'ERROR: a conflict that pip survived'", "exit 1", ""),
        ("echo 'no such package'; exit 1", "true", "no such package"),
        ("", r"printf '10%%\r\033[31mError: red\033[0m\r\n'; exit 1", "Error: red"),
        ("", r"printf 'Error: %s hun\033[1mter22' $TOKEN; exit 1", "Error: *** ***"),
        ("", "echo 'Error: survived'", ""),
    ],
)
def test_a_worker_reports_the_masked_line_of_the_script_that_failed(worker, setup, run, line):
    assert worker.run(run, setup=setup, secrets={"TOKEN": "hunter22"})[0].error_line == line
