"""The API's OpenAPI description. It adds the error reply to every route, and an example to each JSON body."""

from typing import Any

from ninja import Field, Schema
from ninja.openapi.schema import OpenAPISchema
from ninja.operation import Operation

from skyweb.spec import Problem

HELLO = {"yaml": "name: hello\nrun: echo hello\n"}
JOB = {"job_ids": [1]}
DRAIN = {"evict": False, "reason": "Driver update"}
PASSWORD = "replace this phrase"
# The body that the API's page offers for each operation. Without one, the page would fill in every optional field.
EXAMPLES: dict[str, dict[str, Any]] = {
    "launch_jobs": HELLO,
    "dry_run_jobs": HELLO,
    "cancel_jobs": JOB,
    "retry_jobs": JOB,
    "wait_for_jobs": JOB | {"timeout": 10},
    "set_priority": JOB | {"priority": 10},
    "hold_jobs": JOB,
    "release_jobs": JOB,
    "set_limits": {"workspace": "default", "max_jobs": 1000},
    "set_preemption": {"enabled": True},
    "create_schedule": HELLO | {"cron": "0 6 * * *", "time_zone": "UTC"},
    "update_schedule": {"paused": True},
    "set_destination": {"url": "https://hooks.example.com/skyweb", "secret": PASSWORD},
    "set_price": {"pool": "default", "hourly": 0.5},
    "create_volume": {"name": "datasets"},
    "create_pool": {"name": "lab"},
    "apply_pool": {"yaml": "pool:\n  workers: 1\nresources:\n  infra: local\nsetup: echo ready\n"},
    "rollback_pool": {"to": 1},
    "set_health_check": {"script": "test -w /tmp", "interval": 60},
    "set_shared_paths": {"paths": ["/mnt/datasets:ro"]},
    "create_join_token": {"expires_in": 3600},
    "import_node_pools": {"yaml": "rack:\n  hosts: [gpu1.example.com]\n"},
    "set_infra": {"kind": "ssh", "options": {"hosts": ["gpu1.example.com"]}, "replace": False},
    "map_pool": {"names": ["gcp", "A100"]},
    "drain_all": DRAIN,
    "drain_pool": DRAIN,
    "drain_worker": DRAIN,
    "create_user": {"username": "ada", "email": "ada@example.com"},
    "update_user": {"email": "ada@example.com"},
    "change_password": {"old_password": "your password", "password": PASSWORD},
    "reset_password": {"password": PASSWORD},
    "create_workspace": {"name": "research", "private": True},
    "update_workspace": {"private": True},
    "create_token": {"name": "script", "expires_in": 86400},
    "set_secret": {"value": "the secret's value"},
    "log_in": {"username": "admin", "password": "your password"},
}


class ErrorReply(Schema):
    detail: str = Field(description="What is wrong, written for the user.")
    problems: list[Problem] = Field([], description="Only for a bad task file or pool file: each of its errors.")


class Description(OpenAPISchema):
    def responses(self, operation: Operation) -> dict[Any, dict[str, Any]]:
        content = {"application/json": {"schema": self._create_ref_schema(ErrorReply)}}
        # The API's page does not understand ranges such as 4XX, and would call each error undocumented.
        return {**super().responses(operation), "default": {"description": "Any error.", "content": content}}

    def request_body(self, operation: Operation) -> dict[str, Any]:
        body = super().request_body(operation)
        if example := EXAMPLES.get(self.api.get_openapi_operation_id(operation)):
            body["content"]["application/json"]["example"] = example
        return body
