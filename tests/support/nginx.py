"""A real nginx on deploy/nginx.conf, with nothing changed but its ports, its files and the path that it passes."""

import base64
import hashlib
import os
import re
import shutil
import ssl
import subprocess
import tempfile
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.harness import eventually
from tests.support.ports import free_port

CONF = Path(__file__).parents[2] / "deploy/nginx.conf"
KEY = ec.generate_private_key(ec.SECP256R1())
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
MAIN_CONF = f"""
daemon off;
pid nginx.pid;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    {" ".join(f"{kind}_temp_path {kind};" for kind in TEMPORARY)}
    include skyweb.conf;
}}
"""


class Nginx:
    """An nginx that proxies to the web processes on these loopback ports. With `prefix`, it passes only that path.

    `url`, `ca_file` and `env` are set before nginx starts, so that the servers can be started with `env` first.
    """

    def __init__(self, ports, prefix=""):
        self.program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip("needs nginx")
        self.ports, self.port, self.plain_port = list(ports), free_port(), free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="skyweb-nginx-"))
        self.folder.chmod(0o755)  # If root starts nginx, its workers run as nobody.
        self.origin, self.prefix = f"https://127.0.0.1:{self.port}", prefix
        self.url, self.ca_file = self.origin + prefix, self.folder / "fullchain.pem"
        make_certificate(self.folder)
        self.tls = ssl.create_default_context(cafile=self.ca_file)
        # The server's proxy settings, and the certificate that the CLI and agents must trust.
        self.env = {
            "SKYWEB_PUBLIC_URL": self.url,
            "SKYWEB_TRUSTED_PROXIES": "127.0.0.1",
            "SSL_CERT_FILE": str(self.ca_file),
        }

    def __enter__(self):
        text = CONF.read_text()
        for pattern, ours in {
            r"( +server 127\.0\.0\.1):\d+(.*\n)(?:\1:\d+\2)*": "".join(rf"\1:{port}\2" for port in self.ports),
            "listen 80;": f"listen 127.0.0.1:{self.plain_port};",
            "listen 443 ": f"listen 127.0.0.1:{self.port} ",
            r"location \^~ / ": f"location ^~ {self.prefix}/ ",
            "/etc/skyweb/tls": str(self.folder),
        }.items():
            text, count = re.subn(pattern, ours, text)
            assert count, f"{CONF} no longer has {pattern}"
        (self.folder / "skyweb.conf").write_text(text)
        (self.folder / "nginx.conf").write_text(MAIN_CONF)
        with (self.folder / "log").open("w") as log:
            command = [self.program, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        # nginx writes its pid file once it listens.
        eventually(lambda: (self.folder / "nginx.pid").exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.output()
        return self

    def __exit__(self, *error):
        self.process.terminate()
        self.process.wait(60)
        shutil.rmtree(self.folder)

    def output(self):
        return (self.folder / "log").read_text()


def key_fingerprint():
    """Identifies the key of every certificate made here, for Chromium's --ignore-certificate-errors-spki-list."""
    public = KEY.public_key().public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return base64.b64encode(hashlib.sha256(public).digest()).decode()


def make_certificate(folder):
    """Writes a self-signed certificate for 127.0.0.1, and its key."""
    key, now = KEY, datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=skyweb test")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "fullchain.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "privkey.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
