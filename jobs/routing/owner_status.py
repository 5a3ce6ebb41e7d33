"""The rights that a job's owner has now, which may differ from those at the launch. queries.py computes them."""

from enum import StrEnum


class OwnerStatus(StrEnum):
    """Only the jobs of an ADMIN or a MEMBER may start."""

    ADMIN = "admin"
    MEMBER = "member"
    OUTSIDER = "outsider"  # The job's workspace is private, and the owner is not one of its members.
    VIEWER = "viewer"
    DEACTIVATED = "deactivated"
    DELETED = "deleted"
