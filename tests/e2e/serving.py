"""What the tests of saved models share: outside libraries, a table of every kind of column, and a server."""

import functools
import http.client
import importlib
import json
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from jobs import KILTER, PATIENCE_S, ROOT, wait_for
from models_support import draw_labels

RELEASED = ROOT / "tests/released"


@functools.cache
def library(name):
    """Imports one that a script has installed, or the checkout's own package."""
    for script in "parquet-tools", "predictor-tools":
        folder = subprocess.check_output([ROOT / "scripts" / script, "--where"], text=True).strip()
        if not Path(folder).exists():
            pytest.skip(f"scripts/{script} has not installed its libraries")
        if folder not in sys.path:
            sys.path.append(folder)
    sys.path.append(str(ROOT / "python"))
    return importlib.import_module(name)


def mixed_columns(count, seed):
    """Gives columns of every kind that a CSV file holds, as its cells, and the log odds that they plant."""
    rng = np.random.default_rng(seed)
    x, town = rng.normal(size=count), rng.choice(["Köln", "Bonn, West", "Ulm", "1.0"], count)
    tags = [rng.choice(list("abcdef"), rng.integers(1, 4), replace=False) for _ in range(count)]
    words = [
        "great",
        "awful",
        "the",
        "room",
        "was",
        "a",
        "very",
        "stay",
        "we",
        "had",
        "and",
        "so",
        "it",
        "café",
    ]
    notes = [rng.choice(words, 5) for _ in range(count)]
    times = np.datetime64("2026-01-01T00:00:00") + rng.integers(0, 10**7, count)
    columns = {
        "x": [f"{value:.4f}" if rng.random() > 0.03 else "" for value in x],
        "noise": [f"{value:.3f}" for value in rng.normal(size=count)],
        "town": town.tolist(),
        "user_id": [str(2**53 + user) if user else "" for user in rng.integers(0, 12, count).tolist()],
        "member": rng.choice(["true", "false"], count).tolist(),
        "seen": [str(time).replace("T", " ") for time in times],
        "price": [f"${value}" for value in rng.integers(1, 900, count)],
        "tags": ["|".join(each) for each in tags],
        "note": [" ".join(each) + "!" for each in notes],
    }
    liked = np.array([("a" in some) - ("awful" in note) for some, note in zip(tags, notes, strict=True)])
    odds = x + 2.5 * (town == "Ulm") + 2 * liked - 0.6
    return columns, odds, draw_labels(rng, odds)


MIXED_FLAGS = ["--label", "y", "--text", "note", "--list", "tags", "--valid", "none"]


def tensor(name, data, datatype="BYTES", shape=None):
    return {"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}


class Server:
    def __init__(self, spawn, model, *flags, **environment):
        self.process = spawn(KILTER, "serve", model, "--listen", "127.0.0.1:0", *flags, **environment)
        wait_for(lambda: self.process.stdout.endswith("\n") or not self.process.running, "the address")
        assert self.process.running, self.process.stderr
        url = urlsplit(self.process.stdout.strip())
        self.port, self.path = url.port, url.path

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE_S)

    def call(self, path, body=None, headers=None, connection=None):
        """Gives the status, and the reply as JSON if it is that."""
        own = connection or self.connect()
        try:
            text = json.dumps(body) if isinstance(body, dict) else body
            own.request("GET" if body is None else "POST", path, text, headers or {})
            reply = own.getresponse()
            content = reply.read().decode()
            return reply.status, json.loads(content) if "json" in reply.headers["Content-Type"] else content
        finally:
            if not connection:
                own.close()

    def infer(self, inputs, **options):
        """Gives each output's data."""
        status, reply = self.call(self.path + "/infer", {"inputs": inputs}, **options)
        assert status == 200, reply
        return {output["name"]: output["data"] for output in reply["outputs"]}
