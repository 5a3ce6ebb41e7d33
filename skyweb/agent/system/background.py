"""Runs background tasks on the event loop, and blocking calls in threads."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
# The event loop keeps only weak references to tasks, so without this set a running task could be garbage-collected.
_tasks: set[asyncio.Task[Any]] = set()


def start(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a new daemon thread.

    `asyncio.to_thread` has a limited pool, so it could queue behind slow calls, and it would delay the agent's exit.
    """
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(future)
