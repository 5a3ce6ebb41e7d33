"""What counts as a hang, how the timeout grows, and the limit on waiting for the write lock."""

import fcntl
import threading
import time
from types import SimpleNamespace

import pytest
from django.db import OperationalError, connection

from skyweb.base import database, watchdog
from skyweb.base.db import write_lock
from skyweb.base.watchdog import MIN_TIMEOUT, TICK, Watchdog, WatchedBlock


def seconds_until_hung(cpu_share, thread=None):
    span = WatchedBlock(thread or threading.Thread(), clock=0, factor=1)
    return next(tick * TICK for tick in range(1000) if span.is_hung(tick * TICK * cpu_share, MIN_TIMEOUT))


@pytest.mark.parametrize(("cpu_share", "seconds"), [(0, 5), (1, 10), (0.25, 40), (0.001, 60)])
def test_a_thread_hangs_if_it_stands_still_or_spins_and_load_only_gives_it_longer(cpu_share, seconds):
    assert seconds_until_hung(cpu_share) == pytest.approx(seconds, abs=1)


def test_a_thread_that_could_run_but_gets_no_cpu_does_not_stand_still():
    assert seconds_until_hung(0, threading.current_thread()) == pytest.approx(60, abs=1)


def test_the_timeout_doubles_while_a_process_keeps_being_started_and_then_returns(settings, tmp_path, monkeypatch):
    settings.HOME = tmp_path
    started = [Watchdog("scheduler", restart=None) for _ in range(5)]
    assert [one.timeout for one in started] == [5, 5, 10, 20, 40]
    assert Watchdog("web server", restart=None).timeout == 5
    later = SimpleNamespace(time=lambda: time.time() + 601, monotonic=lambda: time.monotonic() + 601)
    monkeypatch.setattr(watchdog, "time", later)
    assert (started[-1].timeout, Watchdog("scheduler", restart=None).timeout) == (5, 5)


def test_a_long_write_that_has_ended_earns_the_next_twice_as_long(settings, tmp_path):
    settings.HOME = tmp_path
    one = Watchdog("scheduler", restart=None)
    one.record_write(8)
    one.record_write(0.01)
    assert one.timeout == 16


def test_the_wait_for_a_file_lock_has_a_limit_and_leaves_nothing_held(tmp_path):
    path = tmp_path / "write.lock"
    with path.open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        before = threading.active_count()
        for _ in range(3):
            with pytest.raises(OperationalError, match="write lock"), write_lock.held(path, 0.02):
                pass
        assert threading.active_count() <= before + 1
    with write_lock.held(path, 60), path.open() as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_write_gives_up_waiting_for_its_turn(db, settings, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 0.05)
    errors = []

    def write():
        try:
            with database.writing():
                pass
        except OperationalError as error:
            errors.append(error)
        connection.close()

    with database.writing(), (settings.HOME / "write.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Inside the test's transaction, `writing` skips this lock.
        (thread := threading.Thread(target=write, daemon=True)).start()
        thread.join(10)
    assert "lock" in str(errors[0])
