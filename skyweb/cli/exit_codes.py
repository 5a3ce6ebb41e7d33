"""The CLI's exit codes, and which one a job's status or an exception gets."""

from skyweb.client import ApiError, ClientError

SUCCEEDED, OTHER_ERROR, FAILED, UNFINISHED, NOT_FOUND, CANCELLED = 0, 1, 100, 101, 102, 103


def code_for(status: str) -> int:
    if status.startswith("FAILED"):
        return FAILED
    return {"SUCCEEDED": SUCCEEDED, "CANCELLED": CANCELLED}.get(status, UNFINISHED)


def explain(error: Exception) -> tuple[str, int]:
    """Returns the message to print for an exception, and the exit code."""
    from skyweb.spec import SpecError

    # The exit code NOT_FOUND means that the job does not exist. A 404 from `/logs` does not get it: the CLI has already
    # fetched the job by then, so what is missing is a task, an attempt or a node.
    if (
        isinstance(error, ApiError)
        and error.path.startswith(("/jobs/", "/arrays/"))
        and not error.path.endswith("/logs")
    ):
        return str(error), NOT_FOUND if error.status == 404 and error.reply else OTHER_ERROR
    if isinstance(error, ClientError | SpecError):
        return str(error), OTHER_ERROR
    if isinstance(error, OSError):
        return ": ".join(str(part) for part in (error.filename, error.strerror or error) if part), OTHER_ERROR
    return f"{type(error).__name__}: {error}. This is a bug in skyweb; SKYWEB_DEBUG=1 shows where.", OTHER_ERROR
