"""The `skyweb-checkpoint` command, with which a job asks for a snapshot, and the agent's end of it.

The command creates a file in a folder of the output, which works in any container and on any worker. The agent answers
by renaming the file, so that a full disk cannot stop it.
"""

import contextlib
import enum
import os
from pathlib import Path

from skyweb.agent.checkpoints.folder import REQUESTS
from skyweb.agent.runtime import job_commands
from skyweb.snapshots import tree

SCRIPT = rf"""#!/bin/sh
# Asks skyweb for a snapshot of $SKYWEB_OUTPUT as it is now.
say() {{ echo "skyweb-checkpoint: $1" >&2; }}
case $* in
    '' | --no-wait) ;;
    *) echo 'Usage: skyweb-checkpoint [--no-wait]
Saves $SKYWEB_OUTPUT as it is now, and makes that what a later attempt starts from.
With --no-wait it returns once the worker has a copy, before the server has it.'
       case $1 in -h | --help) exit 0 ;; *) exit 2 ;; esac ;;
esac
[ -d "$SKYWEB_OUTPUT" ] || {{ say 'it works only inside a job, which has $SKYWEB_OUTPUT.'; exit 2; }}
folder=$SKYWEB_OUTPUT/{REQUESTS}
for try in 1 2 3 4 5; do
    mkdir -p "$folder" && request=$(mktemp "$folder/${{1:+copy-}}XXXXXXXX" 2>/dev/null) && break
done
[ "$request" ] || {{ say "cannot write in $folder."; exit 1; }}
trap 'rm -f "$request" "$request".*; rmdir "$folder" 2>/dev/null' EXIT
waited=0
while :; do
    for state in '' .seen .copied .queued .saved .skipped .failed gone; do [ -e "$request$state" ] && break; done
    case $state in
        '') [ $((waited += 1)) -lt 6000 ] || {{ say "the worker's agent does not answer."; exit 1; }} ;;
        .copied) [ "$1" ] && exit 0 ;;
        .queued) say 'the server cannot take it now. The worker has a copy, and sends it later.'; exit 0 ;;
        .saved) exit 0 ;;
        .skipped) say 'the server is down or out of reach, so this is not saved.'; exit 0 ;;
        .failed) say "the output could not be saved. The job's events say why."; exit 1 ;;
        gone) [ -e "$request.seen" ] || {{ say 'its request was deleted.'; exit 1; }} ;;
    esac
    sleep 0.05
done
"""


class State(str, enum.Enum):
    """The suffix of a request's file. It moves forward, in this order, but for `Requests.reopen`."""

    SEEN = ".seen"
    COPIED = ".copied"
    QUEUED = ".queued"  # Copied, and the server is down or full.
    SAVED = ".saved"
    SKIPPED = ".skipped"  # A gang cannot save without the server.
    FAILED = ".failed"


_UNANSWERED = ("", State.SEEN.value, State.COPIED.value)


class Requests:
    """The requests of one job."""

    def __init__(self, job: Path) -> None:
        self._job = job

    def waiting(self, is_copied_too: bool = False) -> list[str]:
        """Returns the requests that need a capture, and marks them as seen."""
        states = _UNANSWERED if is_copied_too else _UNANSWERED[:2]
        found = [stem for stem, suffix in map(os.path.splitext, self._names()) if suffix in states]
        self.answer(found, State.SEEN)
        return found

    def answer(self, requests: list[str], state: State) -> None:
        self._rename(requests, ["", *(one.value for one in State)][: list(State).index(state) + 1], state)

    def reopen(self, requests: list[str]) -> None:
        """Makes requests wait for a new capture, after theirs was given up."""
        self._rename(requests, [State.COPIED.value], State.SEEN)

    def _rename(self, requests: list[str], earlier: list[str], state: State) -> None:
        with contextlib.suppress(OSError):
            folder = tree.open_folder(self._job, ["output", REQUESTS], create=False)
            for request in requests:
                for suffix in earlier:
                    with contextlib.suppress(OSError):
                        os.rename(request + suffix, request + state.value, src_dir_fd=folder, dst_dir_fd=folder)
            os.close(folder)

    def _names(self) -> list[str]:
        with contextlib.suppress(OSError):
            folder = tree.open_folder(self._job, ["output", REQUESTS], create=False)
            try:
                return os.listdir(folder)[:1000]
            finally:
                os.close(folder)
        return []


def wants_copy(request: str) -> bool:
    """Whether the request was made with --no-wait."""
    return request.startswith("copy-")


def install(folder: Path) -> None:
    with contextlib.suppress(OSError):
        job_commands.install(folder / "skyweb-checkpoint", SCRIPT.encode())
