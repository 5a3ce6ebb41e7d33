"""Which cause stands when an allocation has several."""

import pytest

from skyweb.agent.supervision.ending import Trigger, replaces_cause
from skyweb.protocol import Cause


@pytest.mark.parametrize(
    ("cause", "exit_code", "is_confirmed", "replaced_by"),
    [
        (Cause.EXITED, 0, True, "DATA_FAILURE LOG_FAILURE"),
        (Cause.EXITED, 0, False, "SHUTDOWN_SIGNAL DATA_FAILURE LOG_FAILURE"),
        (Cause.EXITED, 1, True, "WATCHDOG LOG_FAILURE"),
        (Cause.EXITED, 143, False, "SHUTDOWN_SIGNAL WORKER_STOPPED WATCHDOG LOG_FAILURE"),
        (Cause.BAD_FILES, None, False, "SHUTDOWN_SIGNAL WORKER_STOPPED"),
        (Cause.BAD_FILES, None, True, ""),
        (Cause.UNSAVED, 0, False, "SHUTDOWN_SIGNAL"),
        (Cause.STOPPED, 0, True, ""),
        (Cause.TIME_LIMIT, 143, True, ""),
        (Cause.OUT_OF_MEMORY, 137, True, ""),
    ],
)
def test_the_first_cause_stands_unless_a_later_one_explains_it_or_makes_it_misleading(
    cause, exit_code, is_confirmed, replaced_by
):
    replacing = [trigger.name for trigger in Trigger if replaces_cause(trigger, cause, exit_code, is_confirmed)]
    assert replacing == replaced_by.split()
