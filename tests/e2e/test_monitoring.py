"""A job's history, metrics, event files and logs, and who may read them."""

import contextlib
import datetime
import json
import os
import pty
import signal
import stat
import subprocess
from urllib.parse import urlsplit

import pytest
from jobs import KILTER, free_port, last_report, pids, status, wait_for
from watching import checked_metrics, tensorboard_scalars, url_of
from web import fetch

TOKEN = "correct-horse-battery"


def kilter(*arguments, **environment):
    command = [KILTER, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, check=False, env={**os.environ, **environment}
    )


def history_in_report(folder):
    page = kilter("report", folder, "--out", "-").stdout
    return json.loads(page.partition('id="data">')[2].partition("</script>")[0])["history"]


def assert_each_step_is_there_once(folder):
    """Of the counting model with --falling and --evaluate."""
    losses = [[step, pytest.approx(100 / step)] for step in range(1, 190)]
    history = history_in_report(folder)
    assert [[row[0], row[2]] for row in history["loss"]] == losses
    assert {row[1] for row in history["loss"]} == {1}
    assert [epoch["test"]["sum"] for epoch in history["epochs"]] == [1003, 2006, 3009]
    scalars = tensorboard_scalars(folder)
    assert scalars["loss"] == losses
    assert scalars["test/sum"] == [[63, 1003], [126, 2006], [189, 3009]]
    assert [step for step, _ in scalars["epoch/loss"]] == [63, 126, 189]


def test_each_step_is_recorded_once_through_a_rollback_a_new_master_and_a_resume(count, out, gate):
    flags, worker = ["--workers", 2, "--checkpoint-interval", "1h"], ["--falling", "--evaluate"]
    gate.hold_after(30)
    job = count(*flags, worker=worker)
    gate.advance(out, 30)
    assert job.end(signal.SIGTERM) == 143

    job = count(*flags, worker=worker)
    gate.advance(out, 100)
    url = url_of(out)
    wait_for(lambda: history_in_report(out)["step"] == 100, "the history")
    os.kill(pids(out, "pserver")[0], signal.SIGKILL)
    wait_for(lambda: "going back from step 100" in job.stderr, "a rollback")
    gate.advance(out, 140)
    [master] = pids(out, "master")
    os.kill(master, signal.SIGKILL)
    wait_for(lambda: pids(out, "master") not in ([], [master]), "a successor")
    assert status(out)["url"] == url
    assert "kilter_planned_steps 189" in fetch(url + "metrics").text
    gate.open()
    assert [recovery["steps_replayed"] for recovery in job.result()["recoveries"]] == [70, 0]
    assert_each_step_is_there_once(out)
    assert history_in_report(out)["totals"]["recovered"] == 2
    assert status(out)["url"] is None


def test_a_hung_history_holds_up_no_step_and_a_successor_records_what_its_master_could_not(
    count, out, gate, io_faults
):
    gate.hold_after(10)
    job = count(worker=["--falling", "--evaluate"], **io_faults.environment)
    gate.advance(out, 10)
    [master] = pids(out, "master")
    fault = io_faults.arm("hang", "write", "*/tensorboard/*", pid=master)
    gate.advance(out, 11)
    fault.wait()
    gate.advance(out, 150)
    assert history_in_report(out)["step"] <= 11
    os.kill(master, signal.SIGKILL)
    gate.open()
    job.result()
    assert_each_step_is_there_once(out)


def test_a_history_that_is_damaged_or_cannot_be_written_costs_only_a_warning(count, out, gate, io_faults):
    gate.hold_after(10)
    job = count()
    gate.advance(out, 10)
    job.end(signal.SIGTERM)
    (out / "history.jsonl").write_text("nonsense\n")
    refusal = kilter("report", out)
    assert refusal.returncode == 1
    assert "history.jsonl is damaged: delete it" in refusal.stderr
    fault = io_faults.arm("ENOSPC", "write", "*/tensorboard/*")
    gate.open()
    job = count(**io_faults.environment)
    job.result()
    assert fault.struck
    assert job.stderr.count("warning: the job's history will have gaps") == 1
    assert history_in_report(out)["loss"][-1][0] == 189
    assert len(list((out / "tensorboard").iterdir())) == 1


def test_promtool_accepts_the_metrics_from_the_start_and_they_follow_the_job(roles, tmp_path, gate):
    out = tmp_path / 'a "job"\\\n<script>'
    roles.environment["KILTER_OUT"] = str(out)
    roles.start("master")
    url = url_of(out) + "metrics"
    assert checked_metrics(fetch(url).text)["kilter_step"] == 0
    roles.start("pserver")
    workers = [roles.worker("--evaluate") for _ in range(2)]
    wait_for(lambda: len(pids(out, "worker")) == 2)
    gate.advance(out, 70)
    workers[0].end()
    gate.advance(out, 80)
    wanted = [
        'kilter_events_total{kind="recovered"} 1',
        "kilter_step 80",
        f'pid="{workers[1].pid}"',
        "kilter_test_figure{",
    ]
    reply = wait_for(lambda: (reply := fetch(url)) and all(line in reply.text for line in wanted) and reply)
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    metrics = checked_metrics(reply.text)
    assert metrics["kilter_planned_steps"] == 189
    assert metrics['kilter_state{state="running"}'] == metrics['kilter_processes{role="worker"}'] == 1
    assert metrics['kilter_test_figure{name="sum"}'] == 1003
    assert metrics["kilter_last_recovery_seconds"] > 0
    assert any(series.startswith(r'kilter_info{name="a \"job\"\\\n<script>"') for series in metrics)
    [memory] = [value for series, value in metrics.items() if "memory" in series and "worker" in series]
    assert 1 << 20 < memory < 1 << 30


def test_by_default_it_is_on_loopback_read_only_and_deaf_to_other_names(count, out, gate):
    gate.hold_after(1)
    job = count()
    url = url_of(out)
    assert urlsplit(url).hostname == "127.0.0.1"
    assert f"live page: {url}\n" in job.stderr
    for name in "localhost:8080", "[::1]:80", "127.0.0.1":
        assert fetch(url + "page.json", Host=name).status == 200
    assert fetch(url + "page.json", Host="rebound.example").status == 403
    assert fetch(url, method="POST").status == 405
    assert fetch(url + "../job.secret").status == fetch(url + "job.secret").status == 404
    assert not (out / "page.token").exists()


def test_off_loopback_it_asks_for_a_token_that_no_log_shows(spawn, out):
    master = spawn(KILTER, "master", "--out", out, "--http", "0.0.0.0")
    url = f"http://127.0.0.1:{urlsplit(url_of(out)).port}/"
    token = (out / "page.token").read_text().strip()
    assert stat.S_IMODE((out / "page.token").stat().st_mode) == 0o600
    for route in "", "page.json", "metrics":
        for wrong in "", "Bearer ", f"Bearer {token[:-1]}", f"Bearer {token}0", token:
            refusal = fetch(url + route, Authorization=wrong)
            assert refusal.status == 401
            assert str(master.pid) not in refusal.text or not route
        assert fetch(url + route, Authorization=f"Bearer {token}").status == 200
    assert fetch(url + "healthz").status == 200
    assert "page.token" in master.stderr
    assert (
        token not in master.stderr + json.dumps(last_report(out)) + kilter("report", out, "--out", "-").stdout
    )


def test_a_token_that_is_given_is_asked_for_on_loopback_too_and_a_weak_one_is_refused(spawn, out):
    refusal = spawn(KILTER, "master", "--out", out, KILTER_TOKEN="1234").refusal(2)
    assert "KILTER_TOKEN must hold 16 to 4096" in refusal
    spawn(KILTER, "master", "--out", out, KILTER_TOKEN=TOKEN)
    url = url_of(out) + "metrics"
    assert fetch(url).status == 401
    assert fetch(url, Authorization=f"Bearer {TOKEN}", Host="proxy.example").status == 200


def test_the_page_can_be_off(count, out, gate):
    gate.hold_after(1)
    job = count("--http", "off")
    gate.advance(out, 1)
    assert status(out)["url"] is None
    assert "live page" not in job.stderr


@pytest.mark.slow
def test_a_frozen_master_is_a_stall_too(roles, out):
    master = roles.start("master")
    wait_for(lambda: last_report(out), "the master's first report")
    master.popen.send_signal(signal.SIGSTOP)
    shown = wait_for(lambda: "advice" in (shown := status(out)) and shown)
    assert shown["waiting_for"] == "a master that answers"
    assert shown["stalled_seconds"] >= 5
    assert "if the master is frozen, kill it" in shown["advice"]


def test_a_standby_serves_the_same_page(roles, out, gate):
    roles.start("master")
    leader, port = url_of(out), free_port()
    standby = roles.start("master", "--http", f"127.0.0.1:{port}")
    roles.start("pserver")
    roles.worker()
    gate.advance(out, 20)
    wait_for(lambda: "standing by" in standby.stderr)
    url = f"http://127.0.0.1:{port}/page.json"
    shown = wait_for(lambda: (shown := fetch(url).json())["history"]["step"] == 20 and shown)
    assert shown["status"]["url"] == leader
    wait_for(
        lambda: "history" not in fetch(f"{url}?have={fetch(url).json()['version']}").json(), "a short reply"
    )


def test_with_json_logs_every_line_of_standard_error_is_json(spawn, out):
    script = r"""printf 'a "quoted" \033 \377 line\n' >&2; echo result
        until grep -q 'waiting' "$0"; do sleep 0.1; done; exit 3"""
    job = spawn(
        KILTER,
        "run",
        "--log-format",
        "json",
        "--out",
        out,
        "--",
        "sh",
        "-c",
        script,
        out.parent / "process-0.err",
    )
    assert job.wait() == 1
    lines = [json.loads(line) for line in job.stderr.splitlines()]
    for line in lines:
        assert datetime.datetime.strptime(line["time"], "%Y-%m-%dT%H:%M:%S.%f%z").year >= 2020
    said = {(line["source"], line["level"], line["message"]) for line in lines}
    assert ("worker 1", "info", 'a "quoted" \x1b ? line') in said
    assert ("run", "error", "worker 1 exited with status 3") in said
    assert any(line.get("step") == 0 and line["pid"] == job.pid for line in lines)
    assert job.stdout == "[worker 1] result\n"


def test_a_masters_lines_pass_through_as_its_own_json(count, out, gate):
    gate.hold_after(3)
    job = count(KILTER_LOG_FORMAT="json")
    gate.advance(out, 3)
    os.kill(pids(out, "worker")[0], signal.SIGKILL)
    [master] = pids(out, "master")
    gate.open()
    job.result()
    assert ("master", master) in {
        (line["source"], line.get("pid")) for line in map(json.loads, job.stderr.splitlines())
    }
    assert "write text or json" in kilter("status", out, KILTER_LOG_FORMAT="xml").stderr


def on_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
    with subprocess.Popen([KILTER, *arguments], stdout=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    return shown.decode()


def test_status_watch_follows_a_job_to_its_end_and_colour_is_for_terminals_that_want_it(
    count, spawn, out, gate
):
    gate.hold_after(5)
    count()
    gate.advance(out, 5)
    watcher = spawn(KILTER, "status", out, "--watch", "--json")
    wait_for(lambda: watcher.stdout.endswith("\n"))
    gate.open()
    assert watcher.result()["state"] == "done"
    assert json.loads(watcher.stdout.splitlines()[0])["step"] == 5

    assert on_a_terminal("status", out, "--watch").startswith("\033[H\033[J\033[34mdone\033[0m: step 189/189")
    for plain in {"NO_COLOR": "1"}, {"TERM": "dumb"}:
        assert on_a_terminal("status", out, **plain).startswith("done: step 189/189")
    assert "\033" not in kilter("status", out, "--watch", TERM="xterm").stdout


def test_status_watch_fails_with_the_job(count, out):
    assert count(worker=["--quit-step", 2, "--quit-status", 3]).wait() == 1
    watched = kilter("status", out, "--watch")
    assert (watched.returncode, watched.stdout.split(":")[0]) == (1, "failed")


@pytest.mark.slow
def test_nobody_is_told_to_kill_a_worker_that_may_be_compiling(count, out, gate):
    gate.hold_after(0)
    count()
    wait_for(lambda: gate.held() and "for its slots" in status(out).get("waiting_for", ""), "the first slots")
    advice = wait_for(lambda: status(out).get("advice"), "advice")
    assert "compiling" in advice
    assert "kill" not in advice
