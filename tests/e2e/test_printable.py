"""Users' text cannot act on a terminal, and data for programs keeps its exact value."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import pytest
from jobs import KILTER, PATIENCE_S
from watching import checked_metrics, url_of
from web import fetch

# It has ESC, BEL, the C1 controls CSI and NEL, DEL and a right-to-left override, among letters.
ODD = "é\x1b]0t\x07\x9b2J\x85\x7f\u202e猫"
SHOWN = "é?]0t??2J???猫"
RAW = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def kilter(*words, status=0):
    """Its standard output and error, once neither has been found to hold anything raw."""
    done = subprocess.run([KILTER, *map(str, words)], capture_output=True, timeout=PATIENCE_S, check=False)
    stdout, stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, stderr
    assert not RAW.search(stdout + stderr), ascii(stdout + stderr)
    return stdout, stderr


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("printable") / f"{ODD}.csv"
    # A file that is dense with control characters would not be taken for text.
    path.write_text(f"x{ODD},y\n" + "".join(f"{i % 3:.300f},{'abc'[i % 3]}{ODD}\n" for i in range(300)))
    return path


@pytest.fixture(scope="module")
def job(table):
    folder = table.parent / f"job{ODD}"
    command = [KILTER, "train", table, "--model", "logistic", "--workers", "1", "--out", folder]
    subprocess.run(command, capture_output=True, timeout=PATIENCE_S, check=True)
    return folder


def test_names_are_shown_without_their_control_characters(table, job, tmp_path):
    assert f"job{SHOWN}/model" in kilter("train", table, "--model", "logistic", "--out", job)[0]
    assert f"job{SHOWN}/report.html" in kilter("report", job)[0]
    assert f"{SHOWN}.csv" in kilter("data", "stats", table)[0]
    assert f"x{SHOWN}" in kilter("data", "head", table)[0]
    assert f"{SHOWN}-00000" in kilter("data", "convert", table, "--out", tmp_path / ODD)[0]
    for words in ["status"], ["plan"], ["checkpoint", "list"]:
        kilter(*words, job)


@pytest.mark.parametrize(
    "command",
    ["", "status", "report", "plan", "data stats", "checkpoint verify", "submit", "master", "pserver", "k8s"],
)
def test_errors_show_names_without_their_control_characters(command):
    done = subprocess.run(
        [KILTER, *command.split(), ODD.encode() + b"\x9b"], capture_output=True, check=False
    )
    assert done.returncode in (1, 2)
    assert f"{SHOWN}?" in done.stderr.decode()


def test_json_escapes_them_and_keeps_the_value(table):
    assert f"x{ODD}" in json.loads(kilter("data", "head", table, "--json")[0].splitlines()[0])
    assert json.loads(kilter("data", "stats", table, "--json")[0])["columns"][0]["name"] == f"x{ODD}"


def test_predictions_are_exact_in_a_pipe_and_printable_on_a_terminal(table, job):
    command = [KILTER, "predict", job, table]
    assert subprocess.check_output(command).decode().startswith(f"a{ODD}\nb{ODD}\n")
    reader, writer = pty.openpty()
    shown = b""
    with subprocess.Popen(command, stdout=writer), open(reader, "rb", buffering=0) as terminal:
        os.close(writer)
        with contextlib.suppress(OSError):  # A terminal ends with EIO.
            while piece := terminal.read(1 << 16):
                shown += piece
    assert shown.decode().startswith(f"a{SHOWN}\r\nb{SHOWN}\r\n")


def test_the_report_the_page_and_the_metrics_hold_none_raw(job, spawn, tmp_path):
    report = kilter("report", job, "--out", "-")[0]
    data = json.loads(re.search(r'id="data">(.*?)</script>', report)[1])
    assert (data["job"]["name"], data["job"]["settings"]["columns"]) == (f"job{ODD}", [f"x{ODD}"])

    spawn(KILTER, "master", "--out", tmp_path / ODD)
    url = url_of(tmp_path / ODD)
    page, metrics = fetch(url + "page.json"), fetch(url + "metrics").text
    assert not RAW.search(page.text + metrics)
    assert page.json()["job"]["name"] == ODD
    spelt_out = r"é\\u001B]0t\\u0007\\u009B2J\\u0085\\u007F\\u202E猫"
    assert any(series.startswith(f'kilter_info{{name="{spelt_out}"') for series in checked_metrics(metrics))


def test_a_workers_own_output_passes_as_it_is(spawn, out):
    job = spawn(KILTER, "run", "--out", out, "--", sys.executable, "-c", f"print({ODD!a})", PYTHONUTF8="1")
    job.wait()
    assert f"[worker 1] {ODD}\n" in job.stdout
