"""What users.py runs as another user: takes requests as JSON, and prints what each one got."""

import contextlib
import hmac
import http.client
import json
import os
import socket
import sys
from urllib.parse import urlsplit

GREETING, PROOF = 48, 32
ROUTES = ["/", "/page.json", "/metrics", "/healthz", "/readyz", "/?key=leader", "/?key=last"]


def connect(address):
    if address[0] not in "@/":
        parts = urlsplit(f"//{address}".replace("*", "localhost"))
        return socket.create_connection((parts.hostname, parts.port), timeout=60)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    connection.connect("\0" + address[1:] if address[0] == "@" else address)
    return connection


def ask(address, method, route, headers):
    """The status is 0 if the listener does not speak HTTP."""
    client = http.client.HTTPConnection("localhost")
    with connect(address) as client.sock:
        try:
            client.request(method, route, headers=headers)
            reply = client.getresponse()
            return reply.status, reply.read().decode("latin-1")
        except (ConnectionError, http.client.HTTPException):
            return 0, ""


def is_let_in(address, secret):
    """Whether the handshake of docs/formats.md succeeds. None stands for having no secret."""

    def derive(key, purpose, content=b""):
        return hmac.digest(key, purpose + b"\0" + content, "sha256")

    key = derive(secret.encode(), b"kilter secret") if secret else bytes(PROOF)
    own = b"KLA\1\0\1" + bytes(10) + os.urandom(30) + b"\n\n"  # An HTTP server answers once a line ends.
    with (
        connect(address) as connection,
        contextlib.suppress(ConnectionError),
        connection.makefile("rb") as received,
    ):
        connection.sendall(own)
        greetings = received.read(GREETING) + own
        connection.sendall(derive(key, b"kilter caller", greetings))
        return received.read(PROOF) == derive(key, b"kilter listener", greetings)
    return False


def visit(address, secret):
    return {
        "let_in": is_let_in(address, secret),
        "replies": {route: ask(address, "GET", route, {}) for route in ROUTES},
        "post": ask(address, "POST", "/", {})[0],
    }


def get(url, headers):
    parts = urlsplit(url)
    return ask(parts.netloc, "GET", parts.path, headers)


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    answers = {
        "get": [get(url, asked["headers"]) for url in asked.get("get", [])],
        "visit": {address: visit(address, asked.get("secret")) for address in asked.get("visit", [])},
    }
    json.dump(answers, sys.stdout)
