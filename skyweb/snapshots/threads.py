"""Runs the steps of a transfer side by side, with a bound on how many are in memory."""

import threading
from collections.abc import Callable
from typing import Any


class Pool:
    """Runs at most `size` calls at once. Leaving its `with` block waits for them, and raises the first error.

    `ThreadPoolExecutor` does not fit: its queue has no bound, and its threads would keep the agent from exiting while
    they wait for the server.
    """

    def __init__(self, size: int) -> None:
        self._size, self._slots = size, threading.Semaphore(size)
        self._error: BaseException | None = None

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not kind or issubclass(kind, Exception):  # Ctrl-C does not wait.
            for _ in range(self._size):  # type: ignore[assignment]
                self._slots.acquire()
        if self._error and not kind:
            raise self._error

    def start(self, function: Callable[..., object], *arguments: Any) -> None:
        """Waits for a free slot, and starts the call. Raises the error of an earlier call instead, if there is one."""

        def work() -> None:
            try:
                function(*arguments)
            except BaseException as error:
                self._error = self._error or error
            finally:
                self._slots.release()

        self._slots.acquire()
        if self._error:
            self._slots.release()
            raise self._error
        threading.Thread(target=work, daemon=True).start()
