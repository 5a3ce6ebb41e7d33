"""Runs beside the agent on EC2. Passes on a spot interruption notice, and returns once the machine is abandoned."""

import contextlib
import http.client
import json
import sys
import time
import urllib.request
from pathlib import Path

from skyweb.agent.system.folder import Folder
from skyweb.protocol import Cause, Phase

TIME_TO_JOIN = 120
PAUSE = 2  # AWS gives two minutes, and asks that its notices be looked for every five seconds.


def watch(folder: Folder, abandon_after: float, metadata_url: str) -> None:
    notice, needed_at, heard = folder.notice, time.monotonic() + TIME_TO_JOIN, 0.0
    while time.monotonic() - needed_at < max(abandon_after, _unreported_work(folder)):
        time.sleep(min(PAUSE, abandon_after / 4))
        if metadata_url and not notice.exists() and (sentence := interruption(metadata_url)):
            with contextlib.suppress(OSError):
                notice.with_suffix(".new").write_text(sentence)
                notice.with_suffix(".new").replace(notice)
        before = heard
        with contextlib.suppress(OSError):
            heard = folder.heard.stat().st_mtime
        if heard != before or _is_working(folder):
            needed_at = time.monotonic()
    print(f"It ran no job and heard nothing from the server for {abandon_after:g} s, so it shut itself down.")


def interruption(metadata_url: str) -> str:
    """Empty while there is none, which the metadata service says with a 404."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(method: str, path: str, header: str, value: str) -> str:
        request = urllib.request.Request(
            f"{metadata_url.rstrip('/')}/latest/{path}", None, {header: value}, method=method
        )
        with opener.open(request, timeout=2) as reply:
            return reply.read(4096).decode()

    try:
        token = ask("PUT", "api/token", "X-aws-ec2-metadata-token-ttl-seconds", "60")
        action = json.loads(ask("GET", "meta-data/spot/instance-action", "X-aws-ec2-metadata-token", token))
        return f"EC2 takes this spot instance back at {action['time']}."
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException):
        return ""


def _is_working(folder: Folder) -> bool:
    """A pool's finished setup and a gang's waiting node are READY, and only the server could move them on."""
    records = [folder.read(allocation) for allocation in folder.claimed() if allocation > 0]
    return any(record and record.observation.phase in (Phase.SETUP, Phase.RUNNING) for record in records)


def _unreported_work(folder: Folder) -> float:
    """Seconds that the jobs ran whose results the server lacks. Waiting that long costs no more than running again."""
    records = [folder.read(allocation) for allocation in folder.claimed() if allocation > 0]
    ends = [record.observation for record in records if record and record.observation.cause == Cause.EXITED]
    return sum(end.ended_at - end.started_at for end in ends if end.started_at and end.ended_at)


if __name__ == "__main__":
    watch(Folder(Path(sys.argv[1])), float(sys.argv[2]), sys.argv[3])
