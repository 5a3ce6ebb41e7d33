"""Gives the same key to jobs that failed in the same way, so that the database can group them."""

import hashlib
import re

from jobs.models import Job

# A long error line is cut short, at a place that depends on the length of its numbers. So only its start is compared.
COMPARED_LENGTH = 150
_WORKER = re.compile(r" on (?:worker \S+?|node rank \d+ \(worker \S+\))(?=[.:]?(?: |$))")
_VARYING = re.compile(
    r"(?<=[/'\"])(?:tmp|pip-[a-z-]+-)[\w.]{6,}"  # The random names of temporary files.
    r"|\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b|\b(?:0x[0-9a-fA-F]+|[0-9a-f]{7,})\b"
    r"|\b(?=[A-Za-z0-9]{12})(?:[A-Za-z]*\d+[A-Za-z]){2}[A-Za-z0-9]*"  # Ids that mix letters and digits.
    r"|(?:(?<![\w#])-)?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?(?: ?(?:[KMGT]i?B|bytes)\b)?"
)


def key_of(job: Job, worker: str) -> str:
    """Returns the `error_key` of a job that has failed on the named worker, or on none."""
    text = job.error_line or without_worker(job.failure_reason)
    if len(worker) > 1:
        text = re.sub(rf"(?<![\w-]){re.escape(worker)}(?![\w-])", "0", text) if worker in text else text
    pattern = _VARYING.sub("#", text)[:COMPARED_LENGTH]
    # Without an error line, the exit code is all that tells one failure from another.
    return hashlib.sha256((pattern if job.error_line else f"{job.exit_code} {pattern}").encode()).hexdigest()[:12]


def without_worker(failure_reason: str) -> str:
    return _WORKER.sub("", failure_reason)
