"""The exceptions that the client raises."""


class ClientError(Exception):
    """The base class of the client's errors. The message is written for the user to read."""


class Unreachable(ClientError):
    """The server could not be reached, or the connection broke before the reply was complete."""


class ApiError(ClientError):
    """An HTTP error response. `reply` is its JSON, or is empty if it did not come from skyweb, as from a proxy."""

    # Unpickling passes only the message, so the other arguments need defaults. `multiprocessing` pickles exceptions.
    def __init__(
        self, message: str, *, status: int = 0, path: str = "", reply: dict[str, object] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.path = path
        self.reply = reply or {}
