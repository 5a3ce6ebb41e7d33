"""Large workdirs and outputs through real processes, against their targets: `python -m benchmarks transfer`.

The baseline is `tar` piped through OpenSSL's SHA-256 to a synced file. A trip launches a folder as a workdir, saves it
as an output, restores it for a second stage and downloads it. The restored and downloaded copies are synced to the disk
within their times, and checked afterwards. The parts are:

  large      a trip of one file of random bytes
  edit       a launch after a one-line edit, beside that file and among small files, and the bytes that each hop sends
  memory     the peak memory of each process in a trip of a quarter, and of 2.5 times, the size
  meanwhile  launches and cancels during each step of a trip, against an idle server
  others     trips of text, of files of 100 KB and of small files, which have no targets
"""

import argparse
import contextlib
import http.client
import itertools
import os
import random
import select
import shutil
import socket
import socketserver
import statistics
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from skyweb.client import Client
from tests.support.harness import BIN, Deployment, eventually

MB = 10**6
FLAT = 1.25  # The most by which peak memory may grow when the size grows tenfold.
DIGEST = "find . -type f -print0 | LC_ALL=C sort -z | xargs -0 cat | openssl dgst -sha256 -r"
TRIP = f"""name: trip
---
name: save
workdir: work
run: |
  date +ran=%s.%N
  mv * $SKYWEB_OUTPUT && sync -f $SKYWEB_OUTPUT
  date +ended=%s.%N
---
name: restore
run: |
  cd $SKYWEB_OUTPUT && sync -f .
  date +restored=%s.%N
  {DIGEST}
"""
Fill = Callable[[Path], None]
misses: list[str] = []


def main() -> None:
    parts = {"large": large, "edit": edit, "memory": memory, "meanwhile": meanwhile, "others": others}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", action="append", choices=parts, help="Run only this part. It can be repeated.")
    parser.add_argument("--megabytes", type=int, default=2000, help="The size. There are 50 small files for each.")
    options = parser.parse_args()
    print(f"{options.megabytes:,} MB, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for name in options.part or parts:
        parts[name](options.megabytes)
    if misses:
        raise SystemExit(f"\nMissed: {'; '.join(misses)}.")


# The parts


def large(megabytes: int) -> None:
    time_trip(f"{megabytes:,} MB of random bytes", random_file(megabytes), has_targets=True)


def others(megabytes: int) -> None:
    time_trip(f"{megabytes:,} MB of text", text_file(megabytes))
    time_trip(f"{megabytes * 10:,} files of 100 KB", many_files(megabytes * 10, 100_000))
    time_trip(f"{megabytes * 50:,} small files", many_files(megabytes * 50, 2000))


def edit(megabytes: int) -> None:
    time_edit(f"beside {megabytes:,} MB", random_file(megabytes), 0.3)
    time_edit(f"among {megabytes * 50:,} small files", many_files(megabytes * 50, 2000), 1)


def memory(megabytes: int) -> None:
    sizes, peaks = (megabytes // 4, megabytes * 5 // 2), []
    print(f"\nPeak resident memory at {sizes[0]:,} and {sizes[1]:,} MB")
    for size in sizes:
        with serving(random_file(size), MAX_UPLOAD_GIB=max(4, size / 1000)) as server:
            server.agent("worker")
            peaks.append(trip(server).peaks)
    for name, small in peaks[0].items():
        report(name, f"{small:.0f} and {peaks[1][name]:.0f} MiB", peaks[1][name] / small, FLAT)


def meanwhile(megabytes: int) -> None:
    print(f"\nLaunches and cancels during a trip of {megabytes:,} MB, against an idle server: medians")
    with serving(random_file(megabytes)) as server:
        server.agent("worker", cpus=8)
        with probing(server) as idle:
            time.sleep(10)
        with probing(server) as busy:
            steps = trip(server).steps
    for (step, (began, ended)), call in itertools.product(steps.items(), idle):
        usual = statistics.median(seconds for _, seconds in idle[call])
        if found := [seconds for at, seconds in busy[call] if began <= at < ended]:
            median = statistics.median(found)
            figures = f"{median * 1000:.0f} ms, idle {usual * 1000:.0f}, worst of {len(found)} {max(found) * 1000:.0f}"
            report(f"{call} during the {step}", figures, median / usual, 2)
        else:
            print(f"  The {step} was too short for a {call}.")


def time_trip(title: str, fill: Fill, has_targets: bool = False) -> None:
    with serving(fill) as server:
        server.agent("worker")
        base = baseline(server, title)
        done = trip(server)
    spans = {"first launch": (done.steps["upload"][0], done.steps["fetch"][1]), **done.steps}
    targets = {"first launch": 3, "save": 2, "restore": 2, "download": 2, "tar download": 2} if has_targets else {}
    for step, (began, ended) in spans.items():
        name = f"  of that, the {step}" if step in ("upload", "fetch") else step
        report(name, f"{ended - began:.2f} s", (ended - began) / base, targets.get(step))
    print("  CPU seconds: " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in done.cpu.items()))


def time_edit(title: str, fill: Fill, target: float) -> None:
    with serving(fill) as server, Relay(server.port) as client, Relay(server.port) as worker:
        server.agent("worker", url=worker.url)
        server.env |= {"SKYWEB_URL": client.url, "SKYWEB_TOKEN": server.token}
        size = sum(path.stat().st_size for path in (server.folder / "work").rglob("*") if path.is_file())
        base, rounds = baseline(server, f"A one-line edit {title}"), []
        (server.folder / "task.yaml").write_text("workdir: work\nrun: cat train.py\n")
        for number in range(4):
            with (server.folder / "work/train.py").open("a") as script:
                script.write(f"step = {number}\n")
            os.sync()
            client.bytes = worker.bytes = 0
            began = time.time()
            command(server, "jobs", "launch", "-d", "task.yaml")
            seconds = time.time() - began
            assert f"step = {number}" in server.log(wait_for_newest(server))
            rounds.append((seconds, client.bytes, worker.bytes))
    seconds, *sent = map(statistics.median, zip(*rounds[1:], strict=True))
    report("upload", f"{seconds:.2f} s", seconds / base, target)
    for hop, count in zip(("client and server", "server and worker"), sent, strict=True):
        report(f"bytes between {hop}", f"{count:,} of {size:,}", 100 * count / size, 1, "%")


def report(name: str, figures: str, ratio: float, target: float | None, unit: str = "x") -> None:
    verdict = f"at most {target:g}{unit}: {'holds' if ratio <= target else 'MISSED'}" if target else ""
    print(f"  {name:40}{figures:36}{ratio:7.3f}{unit}  {verdict}".rstrip(), flush=True)
    if target and ratio > target:
        misses.append(name)


# Measuring


@dataclass
class Trip:
    steps: dict[str, tuple[float, float]] = field(default_factory=dict)  # When each began and ended.
    peaks: dict[str, float] = field(default_factory=dict)  # MiB, by process.
    cpu: dict[str, float] = field(default_factory=dict)  # Seconds, by process.


@contextlib.contextmanager
def serving(fill: Fill, **settings: object) -> Iterator[Deployment]:
    with Deployment(**settings) as server:
        del server.env["SKYWEB_STOP_GRACE"]
        (server.folder / "work").mkdir()
        fill(server.folder / "work")
        os.sync()
        yield server.apart()


def baseline(server: Deployment, title: str) -> float:
    times = []
    for _ in range(3):
        began = time.time()
        shell("tar cf - work | tee work.tar | openssl dgst -sha256 && sync work.tar", server.folder)
        times.append(time.time() - began)
        (server.folder / "work.tar").unlink()
        os.sync()
    print(f"\n{title}. The baseline is the median of {', '.join(f'{one:.2f}' for one in times)} s.", flush=True)
    return statistics.median(times)


def trip(server: Deployment) -> Trip:
    done, expected = Trip(), shell(DIGEST, server.folder / "work")
    pids = {"web process": server.processes["web"].pid, "agent": server.processes["worker"].pid}
    cpu_before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    (server.folder / "task.yaml").write_text(TRIP)
    began = time.time()
    done.peaks["launch"], done.cpu["launch"] = command(server, "jobs", "launch", "-d", "task.yaml")
    uploaded = time.time()
    job_id = wait_for_newest(server, name="trip")
    log, saved = server.log(job_id), server.api("GET", f"/jobs/{job_id}/outputs", task="save")["saved_at"]
    ran, ended, restored = (float(log.partition(f"{word}=")[2].split()[0]) for word in ("ran", "ended", "restored"))
    saved = datetime.fromisoformat(saved).timestamp()
    done.steps = {"upload": (began, uploaded), "fetch": (uploaded, ran), "save": (ended, saved)}
    done.steps["restore"] = saved, restored
    # The worker deletes the ended job's files, which is not part of a download.
    eventually(lambda: not any((server.folder / "worker/jobs").glob("*/output/*")), within=600, pause=0.5)
    os.sync()
    began = time.time()
    done.peaks["download"], done.cpu["download"] = command(server, "jobs", "download", job_id, "fetched")
    shell("sync -f .", server.folder)
    done.steps["download"] = began, time.time()
    # The dashboard links to this route. The server checks each chunk as it reads it.
    began = time.time()
    with contextlib.closing(http.client.HTTPConnection(server.host, server.port)) as connection:
        headers = {"Authorization": f"Bearer {server.token}"}
        connection.request("GET", f"/api/v1/jobs/{job_id}/outputs.tar", headers=headers)
        with connection.getresponse() as reply, (server.folder / "output.tar").open("wb") as file:
            assert reply.status == 200
            shutil.copyfileobj(reply, file, 1 << 20)
            file.flush()
            os.fsync(file.fileno())
    done.steps["tar download"] = began, time.time()
    (server.folder / "output.tar").unlink()
    assert expected in log and shell(DIGEST, server.folder / "fetched") == expected
    for name, pid in pids.items():
        done.peaks[name], done.cpu[name] = peak_mib(pid), cpu_seconds(pid) - cpu_before[name]
    return done


def command(server: Deployment, *arguments: object) -> tuple[float, float]:
    """Runs `skyweb`, and returns its peak memory in MiB and its CPU seconds."""
    process, peak = server.spawn("client", BIN / "skyweb", *arguments), 0.0
    # The peak that `wait` reports would include this process's memory, from before the command started.
    with os.fdopen(os.pidfd_open(process.pid), "rb", buffering=0) as ended:
        while not select.select([ended], [], [], 0.05)[0]:
            peak = max(peak, peak_mib(process.pid))
    spent = cpu_seconds(process.pid)
    assert server.processes.pop("client").wait() == 0, server.output()
    return peak, spent


def wait_for_newest(server: Deployment, **filters: str) -> int:
    job_id = server.api("GET", "/jobs", limit=1, **filters)["jobs"][0]["job_id"]
    Client(server.url, server.token).wait(job_id, timeout=3600)
    return server.until(job_id, "SUCCEEDED")["job_id"]


@contextlib.contextmanager
def probing(server: Deployment) -> Iterator[dict[str, list[tuple[float, float]]]]:
    """Launches and cancels small jobs until the block ends. Yields when each call began and its seconds, by call."""
    samples, stop, client = defaultdict(list), threading.Event(), Client(server.url, server.token)
    (task := server.folder / "probe.yaml").write_text("name: probe\nrun: sleep 600\n")

    def timed(name: str, call: Callable[[], Any]) -> Any:
        began = time.time()
        result = call()
        samples[name].append((began, time.time() - began))
        stop.wait(0.1)
        return result

    def probe() -> None:
        while not stop.is_set():
            timed("launch command", partial(server.cli, "jobs", "launch", "-d", task, check=True))
            timed("cancel command", partial(server.cli, "jobs", "cancel", "-y", "-n", "probe", check=True))
            for _ in range(2):
                launched = timed("launch call", partial(client.launch, task))
                timed("cancel call", partial(client.cancel, launched["job_ids"]))

    with ThreadPoolExecutor(1) as threads:
        probes = threads.submit(probe)
        try:
            yield samples
        finally:
            stop.set()
        probes.result()


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a local port, and counts their bytes in both directions."""

    daemon_threads = True

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.url, self.bytes, self._port = f"http://127.0.0.1:{self.server_address[1]}", 0, port
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, near: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            for side in (near, far):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (ready := select.select([near, far], [], [])[0][0]).recv(1 << 20):
                self.bytes += len(data)
                (far if ready is near else near).sendall(data)

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


def shell(line: str, folder: Path) -> str:
    return subprocess.check_output(["bash", "-o", "pipefail", "-c", line], cwd=folder, text=True).strip()


def peak_mib(pid: int) -> float:
    """Returns 0 for a process that has exited."""
    return int((Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2] or "0").split()[0]) / 1024


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


# The inputs


def random_file(megabytes: int) -> Fill:
    return lambda folder: _write(folder / "data", (os.urandom(MB) for _ in range(megabytes)))


def text_file(megabytes: int) -> Fill:
    """Lines of JSON, as in a data set. Each megabyte starts with its number, so no two chunks are the same."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlucmfw", k=chance.randint(2, 9))) for _ in range(2000)]
    text = "".join(f'{{"id": {n}, "text": "{" ".join(chance.choices(words, k=20))}"}}\n' for n in range(8000)).encode()
    return lambda folder: _write(folder / "data", ((b"%d\n" % n + text)[:MB] for n in range(megabytes)))


def many_files(count: int, size: int) -> Fill:
    def fill(folder: Path) -> None:
        for number in range(count):
            if not number % 100:
                (inner := folder / f"data/{number // 10_000}/{number // 100}").mkdir(parents=True)
            (inner / f"{number}.bin").write_bytes(os.urandom(size))

    return fill


def _write(path: Path, blocks: Iterator[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(blocks)


if __name__ == "__main__":
    main()
