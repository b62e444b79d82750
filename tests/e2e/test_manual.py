"""The commands and the code of the README, the tutorial and the references, as they stand in those pages.

The pages' Python is run by tests/python/test_examples.py and test_client.py.
"""

import json
import random
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from jobs import (
    CONCRETE,
    KILTER,
    PATIENCE_S,
    ROOT,
    descendants,
    free_port,
    has_settled,
    status,
    tensor,
    wait_for,
)
from manual import blocks
from models_support import predict, train, write_table

TUTORIAL = "docs/tutorial.md"


@pytest.fixture
def checkout(tmp_path):
    """What the pages use of one."""
    folder = tmp_path / "checkout"
    folder.mkdir()
    for name, real in (
        ("build", KILTER.parent),
        ("examples", ROOT / "examples"),
        ("include", ROOT / "include"),
    ):
        (folder / name).symlink_to(real)
    return folder


def shell(script, folder):
    """What the terminal shows."""
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_S,
        check=False,
    )
    assert done.returncode == 0, f"{script}\n{done.stdout}"
    return done.stdout


class Reader:
    """Types the tutorial's commands, and keeps what the terminals show."""

    def __init__(self, checkout):
        self._checkout, self._setup = checkout, blocks(TUTORIAL, "sh")[0]
        self.folder, self.shown, self.typed = checkout / "tutorial", "", {self._setup}
        shell(self._setup, checkout)
        self._setup = self._setup.replace("mkdir ", ": ").replace("cp ", ": ")  # a new terminal has the files

    def name_label(self, label):
        self._setup += f"LABEL='{label}'\n"

    def script(self, heading, number, changes=None):
        block = blocks(TUTORIAL, "sh", heading)[number]
        self.typed.add(block)
        for old, new in (changes or {}).items():
            assert old in block
            block = block.replace(old, str(new))
        return f"cd '{self._checkout}'\n{self._setup}{block}"

    def type(self, heading, number=0, changes=None):
        shown = shell(self.script(heading, number, changes), self._checkout)
        self.shown += shown
        return shown

    def train_and_predict(self, changes=None):
        """Gives the test figures of the two models, and the predictions."""
        self.type("Look at the data", 0)
        self.type("Look at the data", 1)
        figures = re.findall(r"^test: +\w+ ([\d.]+)", self.type("Train", 0, changes), re.MULTILINE)
        self.type("Predict")
        self.type("Measure and explain")
        return [float(figure) for figure in figures], np.loadtxt(self.folder / "predictions.txt")


class EndedEarly(Exception):
    pass


def disturb(reader, job):
    """From the second terminal."""
    folder = reader.folder / "long"

    def settle(workers, servers, lost=None):
        def is_calm():
            if not job.running:
                raise EndedEarly
            now = status(folder)
            recovered = [None] + [recovery["role"] for recovery in now.get("recoveries", [])]
            return now.get("checkpoint_step") and lost in recovered and has_settled(now, workers, servers, 1)

        wait_for(is_calm, f"{workers} workers and {servers} servers, after losing {lost}")

    settle(2, 1)
    for role in "master", "worker", "pserver":
        listed = re.search(rf"^{role} +(\d+)", reader.type("Watch a job", 1), re.MULTILINE)
        assert listed
        assert int(listed[1]) in descendants(job.pid)
        reader.type("Kill something", 0, {"PID": listed[1]})
        settle(2, 1, lost=role)
    reader.type("Kill something", 1)
    settle(1, 2)


def disturb_and_stop(reader, spawn, epochs):
    """False if the job outran the reader."""
    shutil.rmtree(reader.folder / "long", ignore_errors=True)
    script = reader.script("Watch a job", 0, {"30000": epochs, "kilter train": "exec kilter train"})
    job = spawn("bash", "-ec", script)
    try:
        disturb(reader, job)
    except (EndedEarly, AssertionError):
        if status(reader.folder / "long").get("state") != "done":
            raise
    exit_status = job.end(signal.SIGINT)
    if status(reader.folder / "long")["state"] == "done":
        return False
    assert exit_status == 128 + signal.SIGINT, job.stderr
    reader.shown += job.stderr
    return True


def serve(reader, spawn):
    """Gives the prediction for the tutorial's request, which is the first record of the test data."""
    address = {"127.0.0.1:8000": f"127.0.0.1:{free_port()}"}
    server = spawn("bash", "-ec", reader.script("Serve", 0, address | {"kilter serve": "exec kilter serve"}))
    wait_for(lambda: server.stdout or not server.running, "the server's address")
    reply = json.loads(reader.type("Serve", 1, address))
    reader.shown += "\n"  # The reply has no line end.
    assert server.end(signal.SIGINT) == 0, server.stderr
    return reply["outputs"][0]["data"]


def outline(line):
    """Without what varies between machines and runs."""
    line = re.sub(r"MiB +\S+", "MiB HOST", re.sub(r"sha256 \w+", "sha256", line))
    line = re.sub(r"/\S*/tutorial/", "", line)
    return " ".join(re.sub(r"\d[\d.]*", "N", line).split())


@pytest.mark.slow
def test_the_tutorial(checkout, spawn):
    reader = Reader(checkout)
    (baseline, network), predictions = reader.train_and_predict()
    truth = np.loadtxt(reader.folder / "test.csv", delimiter=",", skiprows=1)[:, -1]
    assert round(baseline) == 113
    assert network < 25
    assert np.mean((predictions - truth) ** 2) == pytest.approx(network, rel=1e-3)
    assert serve(reader, spawn) == pytest.approx(predictions[:1])

    stopped = re.search(r"^done: +(\d+) steps.*\nbest: +step (\d+)", reader.type("Stop early"), re.MULTILINE)
    assert stopped and int(stopped[2]) < int(stopped[1])
    first, _, third = map(
        float, re.findall(r"^test: +mse ([\d.]+)", reader.type("Train every day"), re.MULTILINE)
    )
    assert third < first

    # A test types faster than a person, so its job is shorter.
    epochs = next(epochs for epochs in (600, 3000, 15000) if disturb_and_stop(reader, spawn, epochs))
    assert "resuming" in reader.type("Stop and resume", 0, {"30000": epochs})
    assert "the same, byte for byte" in reader.type("Stop and resume", 1, {"30000": epochs})
    assert "recovered from a lost pserver" in (reader.folder / "long/report.html").read_text()

    assert reader.typed == set(blocks(TUTORIAL, "sh"))
    promised = {outline(line) for block in blocks(TUTORIAL, "text") for line in block.splitlines()}
    shown = reader.shown.replace("cannot be reached by any worker", "is gone")  # if they notice first
    assert promised - {"..."} - {outline(line) for line in shown.splitlines()} == set()


@pytest.mark.slow
def test_the_tutorial_on_another_table(checkout):
    """Classes, categories, gaps, semicolons and cells of two lines, with the label in the middle."""
    draw, rows = random.Random(1), ["plan;has left;calls;town"]
    for _ in range(600):
        plan, calls = draw.choice(["basic", "plus"]), draw.randrange(20)
        left = "yes" if calls > (5 if plan == "basic" else 14) else "no"
        town = draw.choice(["Köln", '"Bonn\n""Beuel"""', ""])
        rows.append(f"{plan};{left};{calls if draw.random() > 0.02 else ''};{town}")
    reader = Reader(checkout)
    (reader.folder / "data.csv").write_text("\n".join(rows) + "\n")
    reader.name_label("has left")
    _, chances = reader.train_and_predict({"linear": "logistic"})
    assert np.mean((chances > 0.5) == [";yes;" in row for row in rows[4::5]]) > 0.9


@pytest.mark.slow
def test_the_readme(checkout):
    first, table, _ = blocks("README.md", "sh")  # the last runs its Python
    commands = [line.partition("#")[0].strip() for line in first.splitlines()]
    assert commands == ["make demo", "make test"]
    assert set(commands) <= set((ROOT / ".ci/run").read_text().splitlines())

    shell(table, checkout)
    truth = np.loadtxt(CONCRETE, delimiter=",", skiprows=1)[:, -1]
    assert np.mean((np.loadtxt(checkout / "strengths.txt") - truth) ** 2) < 20


@pytest.mark.slow  # and a program without the sanitizers cannot load a library with them
def test_the_worker_in_c(checkout):
    (code,), (commands,) = blocks("docs/c-api.md", "c"), blocks("docs/c-api.md", "sh")
    (checkout / "line.c").write_text(code)
    assert "y = 3.00x -1.00" in shell(commands.replace("cc ", "cc -Wall -Wextra -Werror ", 1), checkout)
    assert tensor(checkout / "line-job", "line") == pytest.approx([3, -1], abs=1e-3)


def test_the_page_of_commands_is_that_of_the_help(tmp_path):
    subprocess.run([ROOT / "scripts/commands-page", tmp_path / "commands.md"], check=True)
    page = (tmp_path / "commands.md").read_text()
    assert "| `--epochs N` |" in page
    assert page == (ROOT / "docs/commands.md").read_text(), "the help has changed: run scripts/commands-page"


@pytest.mark.slow  # Neither program can load a library that has the sanitizers.
def test_predicting_from_python_and_from_c(checkout):
    data = write_table(
        checkout / "data.csv", size=range(60, 140), town=["Oslo", "Bergen"] * 40, price=range(80)
    )
    train(checkout / "job", data, "--model", "fm", "--epochs", 5)
    (python,), (c,) = blocks("docs/predicting.md", "python"), blocks("docs/predicting.md", "c")
    (checkout / "price.c").write_text(c)
    (checkout / "price.py").write_text(
        python
        + "import sys\nassert not {'pandas', 'polars', 'pyarrow'} & set(sys.modules)\n"
        + "print(f'{prices[0]:.9g}')"
    )
    expected = predict(checkout / "job", "-", input="size,town\n61.5,Oslo\n140,Bergen\n")
    assert (
        shell(
            "cc -Wall -Werror price.c -Iinclude -Lbuild -lkilter && LD_LIBRARY_PATH=build ./a.out", checkout
        ).split()
        == expected
    )
    assert (
        shell(f"KILTER_BIN='{KILTER}' PYTHONPATH='{ROOT}/python' {sys.executable} price.py", checkout).split()
        == expected[:1]
    )
