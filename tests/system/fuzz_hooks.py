"""Hooks for Schemathesis. Random names would only get 404, so most requests are redirected to objects that exist."""

import zlib

import schemathesis

from tests.system.test_api_fuzz import OWN_TOKEN_ID

IN_PATHS = {"job_id": 1, "pool": "team", "worker": "one", "username": "teammate", "workspace": "lab"}
IN_BODIES = {"yaml": "run: work", "job_ids": [1], "pool": "team", "workspace": "lab", "user": "teammate"}


@schemathesis.hook
def before_call(context, case, kwargs):
    body = case.body if isinstance(case.body, dict) else {}
    aim = zlib.crc32(repr((case.path_parameters, case.query, case.body)).encode(errors="replace")) % 4
    # Those objects are never deleted, so the order of the operations does not matter.
    if aim and case.method.upper() != "DELETE":
        case.path_parameters = {name: IN_PATHS.get(name, value) for name, value in (case.path_parameters or {}).items()}
    if aim > 1:
        body.update({name: IN_BODIES[name] for name in body.keys() & IN_BODIES.keys()})

    # Avoid requests that would block, or that would revoke the run's own credentials.
    if isinstance(case.query, dict):
        case.query.pop("follow", None)
    if case.path.endswith("/wait") and body:
        body["timeout"] = 0
    if str((case.path_parameters or {}).get("token_id")) == str(OWN_TOKEN_ID):
        case.path_parameters["token_id"] = 0
    if str((case.path_parameters or {}).get("username")).lower() == "admin":
        case.path_parameters["username"] = "teammate"


@schemathesis.hook
def before_load_schema(context, raw_schema):
    _separate_patterns(raw_schema)
    # Another test sends the examples. A real server must not learn of the hosts that some of them name.
    for operation in (one for methods in raw_schema["paths"].values() for one in methods.values()):
        for body in operation.get("requestBody", {}).get("content", {}).values():
            body.pop("example", None)


def _separate_patterns(node):
    """Schemathesis would merge a long `maxLength` into the pattern beside it, which then takes seconds to compile."""
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _separate_patterns(child)
    if isinstance(node, dict) and "pattern" in node and node.get("maxLength", 0) > 1000:
        node["allOf"] = [{"pattern": node.pop("pattern")}]
