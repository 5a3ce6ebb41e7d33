"""Supervises child processes: restarts them when they die, and stops them when the parent ends.

Once skyweb is ready, the parent execs this file as a script, to free the memory that Django took. So this file must
import only the standard library.
"""

import ctypes
import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
STOP_TIMEOUT = 5
PR_SET_PDEATHSIG = 1
# Carries the children's state across the exec. It holds tokens, so it cannot be an argument, which any user could read.
STATE_VARIABLE = "SKYWEB_UP_STATE"


class Stop(BaseException):
    """Raised when one of STOP_SIGNALS arrives."""


class Child(NamedTuple):
    name: str
    command: list[str]
    variables: dict[str, str] | None = None
    # The one file descriptor that the child inherits. The others given to `Children` are closed.
    descriptor: int | None = None
    final_codes: Sequence[int] = ()  # Exit codes after which the child is not restarted.
    exit_message: str = ""  # If set, this is printed when the child exits, and the child is not restarted.


class Children:
    def __init__(self, descriptors: list[int]) -> None:
        self.given_up = False
        self._descriptors = descriptors  # File descriptors that stay open for as long as the parent lives.
        self._running: dict[int, Child] = {}
        self._started: dict[str, float] = {}

    def __enter__(self) -> "Children":
        for number in STOP_SIGNALS:
            # Under nohup, SIGHUP stays ignored.
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, _raise_stop)
        return self

    def __exit__(self, *error: object) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        deadline = time.monotonic() + STOP_TIMEOUT
        # In reverse order of starting, so that the agent stops before the server, and logs no lost connection.
        for pid in reversed(self._running):
            os.kill(pid, signal.SIGTERM)
            while not os.waitpid(pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                time.sleep(0.01)

    def start(self, child: Child, forked: Callable[[], object] | None = None) -> None:
        """Forks a child, which execs `child.command`, or else calls `forked` if given, to reuse the loaded modules."""
        sys.stdout.flush()
        self._started[child.name], parent = time.monotonic(), os.getpid()
        if pid := os.fork():
            self._running[pid] = child
            return
        code = 1
        try:
            self._set_up_child(child, parent)
            if not forked:
                os.execve(child.command[0], child.command, os.environ | (child.variables or {}))
            forked()
            code = 0
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:
            os._exit(code)

    def watch(self, seconds: float = math.inf) -> None:
        """Handles the exits of children forever. With `seconds`, handles only past exits, then sleeps that long."""
        while True:
            pid, status = os.waitpid(-1, 0 if seconds == math.inf else os.WNOHANG)
            if not pid:
                time.sleep(seconds)
                return
            if child := self._running.pop(pid, None):
                self._on_exit(child, os.waitstatus_to_exitcode(status))

    def hand_over(self, welcome: str, then: Child | None) -> NoReturn:
        """Replaces this process with this file run as a script, which continues in `take_over`.

        STOP_SIGNALS are blocked until `take_over` can handle them. It prints `welcome`, and starts the child `then`.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        for descriptor in self._descriptors:
            os.set_inheritable(descriptor, True)
        state = json.dumps([self._descriptors, self._running, self._started, welcome, then])
        os.execve(sys.executable, [sys.executable, "-IS", __file__], os.environ | {STATE_VARIABLE: state})

    @classmethod
    def take_over(cls) -> None:
        descriptors, running, started, welcome, then = json.loads(os.environ.pop(STATE_VARIABLE))
        with cls(descriptors) as children:
            children._running = {int(pid): Child(*fields) for pid, fields in running.items()}
            children._started = started
            try:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
                print(welcome, flush=True)
                if then:
                    children.start(Child(*then))
                children.watch()
            except Stop:
                print("\nStopped. Running jobs carry on, and the next `skyweb up` adopts them.", flush=True)

    def _on_exit(self, child: Child, code: int) -> None:
        if child.exit_message:
            print(child.exit_message, flush=True)
        elif code in child.final_codes:
            print(f"The {child.name} has ended, and is not started again; see its message above.", file=sys.stderr)
            self.given_up = True
        else:
            print(f"The {child.name} ended with code {code}. Starting it again.", file=sys.stderr)
            time.sleep(max(0, self._started[child.name] + 1 - time.monotonic()))
            self.start(child)

    def _set_up_child(self, child: Child, parent: int) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.setsid()  # Ctrl-C goes to the parent alone, which stops the children in order.
        for descriptor in self._descriptors:
            if descriptor == child.descriptor:
                os.set_inheritable(descriptor, True)
            else:
                os.close(descriptor)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def _raise_stop(*_: object) -> None:
    for number in STOP_SIGNALS:  # Ignore further signals, which would interrupt the children's shutdown.
        signal.signal(number, lambda *_: None)
    raise Stop


if __name__ == "__main__":
    Children.take_over()
