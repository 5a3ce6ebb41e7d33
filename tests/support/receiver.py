"""An HTTP server on loopback that records the webhooks that it receives."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

SECRET = "a signing secret, long enough"


@contextmanager
def receiving(*statuses):
    """Answers with these statuses, and then with 200. While `answering` is cleared, requests hang."""
    statuses, receiver = list(statuses), SimpleNamespace(requests=[], answering=threading.Event())
    receiver.answering.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            heard = SimpleNamespace(path=self.path, headers=self.headers, raw=raw, json=json.loads(raw or "null"))
            receiver.requests.append(heard)
            receiver.answering.wait()
            self.send_response(statuses.pop(0) if statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.url = f"http://127.0.0.1:{server.server_port}/hook/t0ken"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.answering.set()
            server.shutdown()
