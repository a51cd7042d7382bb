"""moto's S3 server on loopback, behind a relay that can cut its connections."""

import os
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from unittest.mock import patch

from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

KEY, SECRET = "AKIAOFTHESETESTS", "a-secret-of-these-tests"


class Relay(socketserver.ThreadingTCPServer):
    """Passes requests on. `fate` sees the start of each, and may "drop" it or "cut" its answer."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target, self.requests, self.fate = target, [], lambda request: None


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        fate = None
        with suppress(OSError), socket.create_connection(self.server.target) as server:
            while True:
                source = select.select([self.request, server], [], [])[0][0]
                if not (data := source.recv(2**16)):
                    return None
                if source is self.request and b" HTTP/1.1\r\n" in data[:2000]:
                    self.server.requests.append(request := data.partition(b" HTTP")[0].decode())
                    if (fate := self.server.fate(request)) == "drop":
                        return None
                if source is server and fate == "cut" and not data.endswith(b"\r\n\r\n"):
                    return self.request.sendall(data[:-10])
                (server if source is self.request else self.request).sendall(data)


@contextmanager
def serving():
    """Yield the relay, with the environment set so that S3's clients talk to nothing else."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    relay = Relay(server.get_host_and_port())
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
    }
    own = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    S3FileSystem.clear_instance_cache()
    try:
        with patch.dict(os.environ, own | settings, clear=True):
            yield relay
    finally:
        S3FileSystem.clear_instance_cache()
        relay.shutdown()
        server.stop()
