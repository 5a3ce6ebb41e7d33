"""A fake AWS: moto, plus prices, capacity errors, and instances that really run their boot script.

All of it runs in a network namespace with no route out, and no address that moto returns is ever used.
"""

import base64
import json
import os
import shutil
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path
from urllib.parse import parse_qsl

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

REGIONS = ["us-east-1", "us-west-2"]
PRICES = {
    "t3.medium": 0.04,
    "m6g.large": 0.07,
    "c6i.large": 0.085,
    "m6i.large": 0.096,
    "m6i.xlarge": 0.192,
    "g6f.large": 0.2,
    "g4ad.xlarge": 0.38,
    "g4dn.xlarge": 0.526,
    "g6.xlarge": 0.8,
    "g6.2xlarge": 0.98,
    "g6.12xlarge": 4.6,
    "p4d.24xlarge": 22,
    "p4de.24xlarge": 27,
    "p5.48xlarge": 55,
}
REGION_MARKUP = {"us-east-1": 1, "us-west-2": 1.1}
SPOT_FRACTION = {"a": 0.3, "b": 0.31, "c": 0.32}  # The spot price as a fraction of the on-demand price, by zone.
# HTTP statuses and the error body, from docs.aws.amazon.com/AWSEC2/latest/APIReference/errors-overview.html.
STATUS = {
    "InsufficientInstanceCapacity": 500,
    "RequestLimitExceeded": 503,
    "UnauthorizedOperation": 403,
    "AuthFailure": 401,
}
ERROR = (
    "<Response><Errors><Error><Code>{}</Code><Message>{}</Message></Error></Errors><RequestID>1</RequestID></Response>"
)
# Stubs for programs that the boot script calls, and that must not act on the machine that runs the tests.
STUB_PROGRAMS = {
    "shutdown": "touch /var/lib/powered-off",
    "useradd": "true",
    "apt-get": "true",
    "nvidia-smi": '[ -n "$GPU" ] && case $1 in *name*) echo "0, GPU-0, NVIDIA $GPU, 23034" ;; esac',
}


class Quiet(WSGIRequestHandler):
    def log(self, *arguments):
        pass


class Instance:
    """Runs an instance's user data as root in a sandbox, with its own /var/lib and PID namespace."""

    def __init__(self, folder, record, user_data, gpu):
        self.folder, self.record, self.notice = folder, record, None
        for part in ("bin", "lib"):
            (folder / part).mkdir(parents=True)
        for name, script in STUB_PROGRAMS.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / "bin" / name).chmod(0o755)
        (folder / "passwd").write_text("root:x:0:0::/root:/bin/sh\nskyweb:x:61234:61234::/tmp:/bin/bash\n")
        (folder / "lib" / "user-data").write_text(user_data)
        (folder / "console").touch()
        mounts = [
            *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/run"),
            *("--perms", "1777", "--tmpfs", "/tmp", "--bind", folder / "lib", "/var/lib"),
            *("--ro-bind", folder / "bin", "/usr/local/bin", "--ro-bind", folder / "passwd", "/etc/passwd"),
            *("--bind", folder / "console", "/dev/console"),
        ]
        rights = [
            word
            for cap in ("SETUID", "SETGID", "CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL")
            for word in ("--cap-add", f"CAP_{cap}")
        ]
        boot = "bash /var/lib/user-data; until [ -e /var/lib/powered-off ]; do sleep 0.1; done"
        self.process = subprocess.Popen(
            [
                shutil.which("bwrap"),
                *mounts,
                "--unshare-pid",
                "--as-pid-1",
                "--unshare-ipc",
                "--cap-drop",
                "ALL",
                *rights,
                "sh",
                "-c",
                boot,
            ],
            env={"PATH": "/usr/local/bin:/usr/bin:/bin", "GPU": gpu},
            start_new_session=True,
        )

    def stop(self):
        """Killing the PID namespace's first process kills every process in it."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, 9)
        self.process.wait()


class FakeAws:
    def __init__(self, folder: Path):
        from moto.ec2 import ec2_backends
        from moto.ec2.models import instance_types
        from moto.server import create_backend_app

        self.folder, self.instances = folder, {}
        self._regions, self._moto = ec2_backends["123456789012"], create_backend_app("ec2")
        self._lock = threading.RLock()
        self._types = instance_types.INSTANCE_TYPES
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True, request_handler=Quiet)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self.reset()

    def reset(self):
        self.refuse = lambda action, request: None  # A test replaces this to return an AWS error code.
        self.boots, self.hidden, self.calls, self.launches = True, 0, Counter(), []
        for instance in self.instances.values():
            instance.stop()
        self.instances = {}
        for region in REGIONS:
            self._regions[region].reservations.clear()
        for group in self.groups():
            group.ec2_backend.delete_security_group(group_id=group.id)

    def close(self):
        self.reset()
        self._server.shutdown()

    def running(self):
        with self._lock:
            self._notice_power_offs()
            found = [one for region in REGIONS for one in self._regions[region].all_instances()]
            return [one for one in found if one.state != "terminated"]

    def groups(self):
        found = [group for region in REGIONS for group in self._regions[region].describe_security_groups()]
        return [group for group in found if group.name.startswith("skyweb-")]

    def end(self, record, reason):
        with self._lock:
            record.terminate()
            record.state_reason.code = reason
            if record.id in self.instances:
                self.instances[record.id].stop()

    def _notice_power_offs(self):
        for instance in self.instances.values():
            if instance.process.poll() is not None and instance.record.state != "terminated":
                self.end(instance.record, "Client.InstanceInitiatedShutdown")

    def _answer(self, environ, start_response):
        request = Request(environ)
        with self._lock:
            response = self._metadata(request) if request.path.startswith("/i-") else self._api(request)
        return response(environ, start_response)

    def _metadata(self, request):
        """Serves IMDSv2, the metadata service, under /INSTANCE_ID/."""
        name, _, path = request.path[1:].partition("/")
        if (request.method, path) == ("PUT", "latest/api/token"):
            return Response("token", 200 if "X-aws-ec2-metadata-token-ttl-seconds" in request.headers else 400)
        if request.headers.get("X-aws-ec2-metadata-token") != "token":
            return Response(status=401)
        if path != "latest/meta-data/spot/instance-action" or not (moment := self.instances[name].notice):
            return Response(status=404)
        return Response(json.dumps({"action": "terminate", "time": moment}))

    def _api(self, request):
        body, region = request.get_data(as_text=True), request.headers["Authorization"].split("/")[2]
        target = request.headers.get("X-Amz-Target", "").rpartition(".")[2]
        asked = json.loads(body) if target else dict(parse_qsl(body))
        action, backend = target or asked["Action"], self._regions[region]
        asked["Region"] = region
        self.calls[action] += 1
        self._notice_power_offs()
        if action == "RunInstances":
            asked["Zone"] = backend.get_subnet(asked["SubnetId"]).availability_zone
            asked["Spot"] = "InstanceMarketOptions.MarketType" in asked
        if code := self.refuse(action, asked):
            return Response(ERROR.format(code, "As the test asked."), STATUS.get(code, 400))
        if action == "GetProducts":
            return Response(json.dumps(_products(asked)))
        if action == "GetParameter":
            image = next(one for one in backend.amis.values() if "ubuntu" in one.name and one.root_device_type == "ebs")
            return Response(json.dumps({"Parameter": {"Value": image.id}}))
        if action == "DescribeSpotPriceHistory":
            return _reply(action, f"<spotPriceHistorySet>{_spot_prices(region)}</spotPriceHistorySet><nextToken/>")
        if action == "GetConsoleOutput":
            console = (self.instances[asked["InstanceId"]].folder / "console").read_bytes()
            return _reply(action, f"<output>{base64.b64encode(console).decode()}</output>")
        if action == "DescribeInstances" and self.hidden and self.launches:
            self.hidden -= 1
            return _reply(action, "<reservationSet/>")
        if action == "RunInstances" and any(one["ClientToken"] == asked["ClientToken"] for one in self.launches):
            return Response(ERROR.format("IdempotentParameterMismatch", "That token has been used."), 400)
        # Ask moto only for the priced types, because listing all 1,400 takes it seconds.
        if action == "DescribeInstanceTypes":
            body += "".join(f"&InstanceType.{n}={name}" for n, name in enumerate(PRICES.keys() & self._types.keys(), 1))
        if action == "DescribeInstanceTypeOfferings":
            body += "&Filter.1.Name=instance-type" + "".join(
                f"&Filter.1.Value.{n}={name}" for n, name in enumerate(PRICES, 1)
            )
        headers = {"Authorization": request.headers["Authorization"], "Content-Type": request.content_type}
        reply = self._moto.test_client().post("/", data=body, headers=headers)
        if action == "RunInstances" and reply.status_code == 200:
            self._boot(list(backend.all_instances())[-1], asked)
        if action == "TerminateInstances" and (instance := self.instances.get(asked["InstanceId.1"])):
            instance.stop()
        return Response(reply.data, reply.status_code)

    def _boot(self, record, asked):
        self.launches.append(asked)
        record.client_token = asked["ClientToken"]
        user_data = base64.b64decode(asked["UserData"]).decode()
        assert len(user_data) < 16_384
        assert "169.254" not in user_data
        user_data = user_data.replace(self.url, f"{self.url}/{record.id}")
        gpus = self._types[record.instance_type].get("GpuInfo", {}).get("Gpus", [{"Name": ""}])
        if self.boots:
            self.instances[record.id] = Instance(self.folder / record.id, record, user_data, gpus[0]["Name"])


def _reply(action, content):
    return Response(f"<{action}Response>{content}</{action}Response>")


def _products(asked):
    """The reply of GetProducts: pages of five products, each encoded as a JSON string."""
    region = next(one["Value"] for one in asked["Filters"] if one["Field"] == "regionCode")
    start, products = int(asked.get("NextToken", 0)), []
    for name, price in list(PRICES.items())[start : start + 5]:
        rate = {"unit": "Hrs", "pricePerUnit": {"USD": f"{price * REGION_MARKUP[region]:.10f}"}}
        terms = {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": rate}}}}
        products.append(json.dumps({"product": {"attributes": {"instanceType": name}}, "terms": terms}))
    return {"PriceList": products} | ({"NextToken": str(start + 5)} if start + 5 < len(PRICES) else {})


def _spot_prices(region):
    return "".join(
        f"<item><instanceType>{name}</instanceType><spotPrice>{price * REGION_MARKUP[region] * part:.6f}</spotPrice>"
        f"<timestamp>{time.strftime('%Y-%m-%d')}T00:00:00Z</timestamp>"
        f"<availabilityZone>{region}{zone}</availabilityZone></item>"
        for name, price in PRICES.items()
        for zone, part in SPOT_FRACTION.items()
    )
