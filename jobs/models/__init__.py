"""The jobs app's tables. A submission has jobs, a job has tasks, a task has attempts, and an attempt has nodes."""

from jobs.models.attempts import Allocation, Attempt
from jobs.models.counts import NameList, Tally
from jobs.models.forwarding import Forwarding
from jobs.models.jobs import Event, Job, Shape, Task
from jobs.models.limits import Limit
from jobs.models.notifications import Destination, Notification
from jobs.models.restored import RestoredRetry
from jobs.models.retention import Inventory, Leftover
from jobs.models.schedules import Schedule, ScheduledRun
from jobs.models.storage import GangSave, Output, Snapshot, Storage, Upload, Use
from jobs.models.submissions import Label, Submission
from jobs.models.suspicions import Suspicion
from jobs.models.unconverted import OldOutput, OldUpload
from jobs.models.unsaved import UnsavedOutput
from jobs.models.usage import JobCost, Meter, Price, Usage
from jobs.models.warmth import Warmth

__all__ = [
    "Allocation",
    "Attempt",
    "Destination",
    "Event",
    "Forwarding",
    "GangSave",
    "Inventory",
    "Job",
    "JobCost",
    "Label",
    "Leftover",
    "Limit",
    "Meter",
    "NameList",
    "Notification",
    "OldOutput",
    "OldUpload",
    "Output",
    "Price",
    "RestoredRetry",
    "Schedule",
    "ScheduledRun",
    "Shape",
    "Snapshot",
    "Storage",
    "Submission",
    "Suspicion",
    "Tally",
    "Task",
    "UnsavedOutput",
    "Upload",
    "Usage",
    "Use",
    "Warmth",
]
