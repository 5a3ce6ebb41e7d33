"""The three log stores, against local servers. The OTLP and Google fakes parse requests with the official schemas."""

import json
import threading
import time
from contextlib import contextmanager
from urllib.parse import parse_qs

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from werkzeug import Request, Response
from werkzeug.serving import make_server

from jobs.log_stores import forwarder, lines
from jobs.log_stores import registry as log_stores
from tests.pools.providers.ec2.conftest import no_route_out  # noqa: F401 (a fixture)

DAY = 86400
HARD = (
    b'say "hi"\n\n\xff\n'
    + b"\x01" * lines.MAX_LINE_BYTES * 4
    + b"\n"
    + b"\xff" * lines.MAX_LINE_BYTES
    + b"\nno newline"
)
HARD_TEXTS = [
    'say "hi"',
    "",
    "\\xff",
    *["\x01" * lines.MAX_LINE_BYTES] * 4,
    "\\xff" * lines.MAX_LINE_BYTES,
    "no newline",
]


@contextmanager
def serving(application):
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


def test_otlp(rig, monkeypatch):
    from google.protobuf import json_format
    from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as schema

    taken, answers = [], [Response(status=429, headers={"Retry-After": "60"}), Response("<h1>Sign in</h1>")]

    @Request.application
    def collector(request):
        assert (request.path, request.mimetype) == ("/otlp/v1/logs", "application/json")
        assert request.headers["Authorization"] == "Basic a2V5=="
        if answers:
            return answers.pop(0)
        taken.extend(json_format.Parse(request.data, schema.ExportLogsServiceRequest()).resource_logs)
        return Response("{}")

    monkeypatch.setenv("no_proxy", "*")
    with serving(collector) as url:
        rig.start("otlp", endpoint=f"{url}/otlp/", headers="Authorization=Basic%20a2V5==", additional_labels="site=a")
        job_id = rig.run(HARD)
        assert "status 429" in rig.forward().error and "status 429" in rig.forward(after=59).error
        assert "Sign in" in rig.forward(after=2).error
        assert rig.forward(after=4).waiting_bytes == 0
        records = [record for one in taken for record in one.scope_logs[0].log_records]
        assert [record.body.string_value for record in records] == HARD_TEXTS
        times = [record.time_unix_nano for record in records]
        assert times == sorted(set(times)) and abs(times[0] / 1e9 - time.time()) < 600
        labels = {one.key: one.value.string_value for one in taken[0].resource.attributes}
        assert labels.items() >= {"job_id": str(job_id), "task": "train", "user": "admin", "site": "a"}.items()

        partly = schema.ExportLogsServiceResponse(partial_success={"rejected_log_records": 1, "error_message": "big"})
        answers.append(Response(json_format.MessageToJson(partly)))
        rig.run(b"a\nb\n")
        status = rig.forward()
        assert (status.refused_lines, status.waiting_bytes, status.error) == (1, 0, "The store dropped some lines: big")


def test_a_token_that_the_store_repeats_is_neither_shown_nor_logged(rig, monkeypatch, caplog):
    @Request.application
    def collector(request):
        return Response(f"no match: {request.headers['Authorization']}, {request.headers['X-Key']}", 401)

    monkeypatch.setenv("no_proxy", "*")
    with serving(collector) as url:
        rig.start("otlp", endpoint=url, headers=f"Authorization=Bearer%20{'s3cret' * 100},X-Key=my-s3cret")
        rig.run(b"a\n")
        assert rig.forward().error.endswith("status 401: no match: Bearer ***, ***")
    assert "no match" in caplog.text and "s3cret" not in caplog.text


@pytest.mark.slow
def test_cloud_logging(no_route_out, rig, tmp_path):  # noqa: F811
    from google.auth import jwt
    from google.cloud.logging_v2.types import WriteLogEntriesRequest

    key, taken, pem = rsa.generate_private_key(65537, 2048), [], serialization.Encoding.PEM

    @Request.application
    def google(request):
        if request.path == "/token":
            public = key.public_key().public_bytes(pem, serialization.PublicFormat.PKCS1)
            claims = jwt.decode(parse_qs(request.get_data(as_text=True))["assertion"][0], public)
            assert claims["scope"] == "https://www.googleapis.com/auth/logging.write"
            return Response(json.dumps({"access_token": "t0ken", "expires_in": 3600}))
        assert (request.path, request.headers["Authorization"]) == ("/v2/entries:write", "Bearer t0ken")
        written = WriteLogEntriesRequest.pb(WriteLogEntriesRequest.from_json(request.data))
        assert len(request.data) < 10e6 and not written.partial_success
        assert all(one.ByteSize() < 250_000 and time.time() - one.timestamp.seconds < DAY for one in written.entries)
        if any(entry.text_payload == "poison" for entry in written.entries):
            return Response('{"error": {"code": 400, "status": "INVALID_ARGUMENT"}}', 400)
        taken.append(written)
        return Response("{}")

    with serving(google) as url:
        file = tmp_path / "key.json"
        rig.start("gcp", credentials_file=file, endpoint_url=url, log_name="ml/jobs", additional_labels="site=a")
        job_id = rig.run(b"poison\n" + HARD, age=40 * DAY)
        assert str(file) in rig.forward().error
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()
        account = {"client_email": "a@b.test", "token_uri": f"{url}/token", "project_id": "lab-1"}
        file.write_text(json.dumps({"type": "service_account", "private_key": private, **account}))
        assert rig.forward(after=2).refused_lines == 1
    entries = sorted((one for written in taken for one in written.entries), key=lambda entry: entry.insert_id)
    assert [entry.text_payload for entry in entries] == [forwarder.REFUSED_NOTICE, *HARD_TEXTS]
    assert {(one.log_name, one.resource.type) for one in taken} == {("projects/lab-1/logs/ml%2Fjobs", "global")}
    assert dict(taken[0].labels).items() >= {"job_id": str(job_id), "user": "admin", "site": "a"}.items()


@pytest.mark.slow
def test_cloudwatch(no_route_out, rig, tmp_path):  # noqa: F811
    import boto3
    from moto.server import create_backend_app

    moto, lock = create_backend_app("logs"), threading.Lock()

    @Request.application
    def aws(request):
        """A fake CloudWatch that also enforces the limits that moto ignores."""
        assert "Credential=fromfile/" in request.headers["Authorization"]
        events = json.loads(request.data).get("logEvents", [])
        assert sum(len(event["message"].encode()) + 26 for event in events) <= 1 << 20
        with lock:
            return moto.test_client().post("/", data=request.data, headers=dict(request.headers))

    (file := tmp_path / "keys").write_text("[default]\naws_access_key_id = fromfile\naws_secret_access_key = test\n")
    with serving(aws) as url:
        options = {"region": "us-east-1", "credentials_file": file, "endpoint_url": url}
        rig.start("aws", **options, auto_create_group="False", additional_tags=f"site={'a' * 2000}")
        hard, many = rig.run(HARD, age=40 * DAY), rig.run(b"x\n" * 600)
        assert "log group does not exist" in rig.forward().error
        rig.start("aws", **options, auto_create_group="true")
        assert (rig.forward().refused_lines, log_stores.unsent_jobs()) == (0, set())

        keys = {"aws_access_key_id": "fromfile", "aws_secret_access_key": "test"}
        client = boto3.Session(**keys).client("logs", "us-east-1", endpoint_url=url)
        for job_id, texts in ((hard, HARD_TEXTS), (many, ["x"] * 600)):
            prefix = f"skyweb-job-{job_id}-attempt-1-node-0-"
            [stream] = client.describe_log_streams(logGroupName="skyweb-logs", logStreamNamePrefix=prefix)["logStreams"]
            events = client.get_log_events(logGroupName="skyweb-logs", logStreamName=stream["logStreamName"])["events"]
            found = [json.loads(event["message"]) for event in events]
            assert [one["log"] for one in found] == texts
            assert (found[0]["job_id"], found[0]["task"], found[0]["user"]) == (str(job_id), "train", "admin")
