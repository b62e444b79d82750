"""A real S3 server, a client of it, and a proxy that delays and breaks requests. The tests use them too."""

import contextlib
import dataclasses
import hashlib
import hmac
import http.client
import http.server
import itertools
import os
import re
import socket
import subprocess
import threading
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

KEY_ID, SECRET, REGION = "kilter-test-key", "kilter-test-secret", "us-east-1"


def program() -> Path:
    script = Path(__file__).resolve().parents[1] / "scripts/s3-tools"
    return Path(subprocess.check_output([script, "--where"], text=True).strip())


def why_not() -> str | None:
    return None if program().exists() else "MinIO is not installed: run scripts/s3-tools"


def signed(method: str, host: str, target: str, body: bytes, service: str = "s3") -> dict[str, str]:
    """The headers of a request. `target` is an escaped path, with a sorted query."""
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    digest = hashlib.sha256(body).hexdigest()
    headers = {"host": host, "x-amz-content-sha256": digest, "x-amz-date": moment}
    names, lines = ";".join(headers), "".join(f"{name}:{value}\n" for name, value in headers.items())
    path, _, query = target.partition("?")
    request = hashlib.sha256("\n".join([method, path, query, lines, names, digest]).encode()).hexdigest()
    scope = f"{moment[:8]}/{REGION}/{service}/aws4_request"
    key = f"AWS4{SECRET}".encode()
    for text in *scope.split("/"), f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{request}":
        key = hmac.digest(key, text.encode(), "sha256")
    proof = f"Credential={KEY_ID}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    return {**headers, "authorization": f"AWS4-HMAC-SHA256 {proof}"}


def texts(xml: bytes, name: str) -> list[str]:
    return [element.text or "" for element in ElementTree.fromstring(xml).iterfind(f".//{{*}}{name}")]


class Minio:
    """Runs on a free port of `host`, inside a `with`. `prefix` is a command that runs another."""

    def __init__(self, folder: Path, host: str = "127.0.0.1", prefix: tuple[str, ...] = ()) -> None:
        self._folder, self._prefix, self._numbers = folder, prefix, itertools.count()
        self._program = program()
        with socket.create_server((host, 0)) as probe:
            self.address = f"{host}:{probe.getsockname()[1]}"

    def __enter__(self) -> "Minio":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        settings = {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off"}
        settings |= {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self._folder)}
        # With this setting it takes no large buffers in advance.
        settings |= {"MINIO_CI_CD": "on", "PATH": os.environ["PATH"]}
        self._folder.mkdir(exist_ok=True)
        command = [
            *self._prefix,
            self._program,
            "server",
            "--quiet",
            "--address",
            self.address,
            self._folder / "data",
        ]
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(list(map(str, command)), env=settings, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if self.call("GET", "/")[0] == 200:
                    return
            time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"MinIO did not start: {(self._folder / 'log').read_text()}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def call(self, method: str, target: str, body: bytes = b"", service: str = "s3") -> tuple[int, bytes]:
        headers = signed(method, self.address, target, body, service)
        if service == "sts":
            headers["content-type"] = "application/x-www-form-urlencoded"
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=120)) as connection:
            connection.request(method, target, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def make_bucket(self) -> "Bucket":
        bucket = Bucket(self, f"bucket-{next(self._numbers)}")
        bucket.call("PUT")
        return bucket


class Bucket:
    def __init__(self, server: Minio, name: str) -> None:
        self._server, self.name, self.url = server, name, f"s3://{name}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://{server.address}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def call(
        self, method: str, key: str = "", body: bytes = b"", query: dict[str, str] | None = None
    ) -> bytes:
        fields = urllib.parse.urlencode(sorted((query or {}).items()), quote_via=urllib.parse.quote)
        target = f"/{self.name}/{urllib.parse.quote(key)}" + (f"?{fields}" if fields else "")
        status, reply = self._server.call(method, target, body)
        if status // 100 != 2:
            raise (FileNotFoundError if status == 404 else OSError)(f"{method} {target}: {status} {reply!r}")
        return reply

    def put(self, key: str, content: bytes) -> str:
        """Returns the object's URL."""
        self.call("PUT", key, content)
        return f"{self.url}/{key}"

    def get(self, key: str) -> bytes:
        return self.call("GET", key)

    def delete(self, key: str) -> None:
        self.call("DELETE", key)

    def keys(self, prefix: str = "") -> list[str]:
        found, query = [], {"list-type": "2", "prefix": prefix}
        while True:
            page = self.call("GET", query=query)
            found += texts(page, "Key")
            if texts(page, "IsTruncated") != ["true"]:
                return found
            query["continuation-token"] = texts(page, "NextContinuationToken")[0]

    def open_uploads(self) -> list[str]:
        """The keys of the uploads in parts that were neither completed nor aborted."""
        return texts(self.call("GET", query={"uploads": ""}), "Key")


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]  # The names are in lower case.
    at_s: float  # This is on the monotonic clock.
    fault: str | None = None
    reply_bytes: int = 0

    def matches(self, pattern: str) -> bool:
        return bool(re.search(pattern, f"{self.method} {self.target}"))


# These faults are answers of the proxy's own. Of the others, "drop" closes the connection before the server
# sees the request, "lose" does so in place of the reply, and "cut" in the middle of it. "ignore conditions"
# passes on a write without its If-None-Match, as some servers would treat it. "shorten" gives half the reply
# with a length to match, as a proxy does that has lost the rest.
REFUSALS = {
    "503": "SlowDown",
    "500": "InternalError",
    "409": "ConditionalRequestConflict",
    "403": "AccessDenied",
}


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to `upstream`, inside a `with`, and notes them in `requests`. Each waits for
    `delay_s`, and suffers the fault that `choose_fault` names for it, if any."""

    request_queue_size = 256

    def __init__(self, upstream: str, host: str = "127.0.0.1") -> None:
        super().__init__((host, 0), _Relay)
        self.upstream, self.endpoint = upstream, f"http://{host}:{self.server_address[1]}"
        self.delay_s = 0.0
        self.choose_fault: Callable[[Request], str | None] = lambda _: None
        self.requests: list[Request] = []

    def __enter__(self) -> "Proxy":
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Proxy

    def handle(self) -> None:
        self._upstream = http.client.HTTPConnection(self.server.upstream, timeout=120)
        with contextlib.closing(self._upstream), contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def _pass_on(self, request: Request, body: bytes) -> tuple[int, list[tuple[str, str]], bytes]:
        if request.fault in REFUSALS:
            code = REFUSALS[request.fault]
            return (
                int(request.fault),
                [],
                f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(),
            )
        headers = request.headers
        if request.fault == "ignore conditions":
            headers = signed(request.method, headers["host"], request.target, body)
        self._upstream.request(request.method, request.target, body or None, headers)
        reply = self._upstream.getresponse()
        own = ("content-length", "transfer-encoding", "connection")
        return reply.status, [pair for pair in reply.getheaders() if pair[0].lower() not in own], reply.read()

    def _relay(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        size = int(headers.get("content-length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionError("the client has gone")
        request = Request(self.command, self.path, headers, time.monotonic())
        request.fault = self.server.choose_fault(request)
        self.server.requests.append(request)
        time.sleep(self.server.delay_s)
        self.close_connection = request.fault in ("drop", "lose", "cut")
        if request.fault == "drop":
            return
        status, reply_headers, reply = self._pass_on(request, body)
        if request.fault == "lose":
            return
        if request.fault == "shorten" and status // 100 == 2:
            reply = reply[: len(reply) // 2]
        request.reply_bytes = len(reply)
        self.send_response_only(status)
        for name, value in *reply_headers, ("Content-Length", str(len(reply))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply[: len(reply) // 2] if request.fault == "cut" else reply)

    do_GET = do_PUT = do_POST = do_DELETE = _relay
