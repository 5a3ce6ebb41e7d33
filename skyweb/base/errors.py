"""The errors that actions raise to refuse a request. The API, the pages and the admin show their text to the user."""


class Refused(Exception):
    status = 400


class Forbidden(Refused):
    status = 403


class NotFound(Refused):
    """The object does not exist, or the caller may not see it."""

    status = 404


class Removed(NotFound):
    """Retention has deleted the data."""

    status = 410


class Conflict(Refused):
    status = 409


class TooLarge(Refused):
    status = 413


class BadParameter(Refused):
    status = 422
