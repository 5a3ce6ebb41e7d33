"""Refusals. Actions raise them, and the API, the pages and the admin show their text."""


class Refused(Exception):
    status = 400


class Forbidden(Refused):
    status = 403


class NotFound(Refused):
    """Also for what exists and may not be seen."""

    status = 404


class Removed(NotFound):
    """By retention."""

    status = 410


class Conflict(Refused):
    status = 409


class TooLarge(Refused):
    status = 413


class BadParameter(Refused):
    status = 422
