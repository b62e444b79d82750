"""The live page and the report, in a real browser."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from browser import PROGRAM, Browser
from jobs import CONCRETE, KILTER, pids, status, wait_for
from watching import url_of
from web import fetch

pytestmark = pytest.mark.slow
CURVE_POINTS = "document.querySelector('#loss .blue .curve')?.points.length"
MARKUP = "<script>window.struck=1<img src=x onerror=struck=1>"
TOKEN = "correct-horse-battery"


@pytest.fixture
def browser(tmp_path):
    if not shutil.which(PROGRAM):
        pytest.skip("Chromium is missing: run scripts/watch-tools")
    browser = Browser(tmp_path / "browser")
    yield browser
    browser.close()
    assert not browser.errors


def events(kind):
    return f"document.querySelectorAll('#events [data-kind={kind}]').length"


def test_under_chaos_the_curve_grows_and_a_recovery_appears(browser, count, out, gate):
    gate.hold_after(20)
    job = count("--workers", 2, "--chaos", "700ms", worker=["--falling", "--evaluate", "--epochs", 10**5])
    url = url_of(out)
    browser.open(url)
    browser.wait(f"{CURVE_POINTS} == 20")
    gate.hold_after(150)
    browser.wait(f"{CURVE_POINTS} == 150")
    browser.wait_for_text("#epochs", "test sum 2006")
    gate.open()
    browser.wait(events("lost"))
    browser.wait(events("recovered"))
    browser.wait("document.querySelector('#speed .point.green') !== null")
    browser.wait_for_text("#tiles", "Last failure cost")
    assert "chaos: killing" in job.stderr
    assert all(request.startswith((url, "data:")) for request in browser.requests)


def test_it_shows_processes_and_times_and_fits_a_phone(browser, count, out):
    count("--workers", 2, worker=["--falling", "--evaluate", "--sleep-ms", 2, "--epochs", 1000])
    browser.open(url_of(out))
    browser.wait_for_text("#times", "Compute")
    browser.wait_for_text("#census", "2 workers")
    for pid in pids(out, "worker") + pids(out, "pserver") + pids(out, "master"):
        browser.wait(
            rf"/{pid}\s[^\n]*\s+\d+%\s+[\d.]+ MiB/.test(document.querySelector('#processes').innerText)"
        )
    browser.wait("/Time left\\s+\\d/.test(document.querySelector('#tiles').innerText)")
    browser.wait("document.querySelector('#epochs .curve') !== null")
    for width in 1360, 800, 360:
        browser.resize(width, 800)
        assert browser.run("document.documentElement.scrollWidth") == width


def test_a_job_and_a_column_named_script_show_as_text_live_and_in_the_report(browser, spawn, tmp_path):
    out, data = tmp_path / MARKUP, tmp_path / "data.csv"
    label, other = "</script><script>struck=1</script>", "<!--<script>"
    data.write_text(f"{other},{label}\n" + "".join(f"{i % 17},{i % 17 * 2}\n" for i in range(200)))
    job = spawn(KILTER, "train", data, "--model", "linear", "--epochs", 10**6, "--out", out)

    def check():
        browser.wait(CURVE_POINTS)
        assert browser.text("#name") == MARKUP
        assert MARKUP in browser.run("document.title")
        assert {label, other} <= set(browser.text("#settings").splitlines())
        assert browser.run("[window.struck ?? 0, document.images.length]") == [0, 0]

    browser.open(url_of(out))
    check()
    assert job.end(signal.SIGTERM) == 143
    subprocess.run([KILTER, "report", out], check=True)
    browser.open((out / "report.html").as_uri())
    check()
    assert browser.text("#state") == "Stopped"


def test_the_report_of_a_finished_job_needs_no_other_file(browser, spawn, out, tmp_path):
    flags = ["--model", "mlp", "--epochs", 5, "--test", CONCRETE, "--test-each-epoch", "--json"]
    result = spawn(KILTER, "train", CONCRETE, *flags, "--out", out).result()
    report = tmp_path / "elsewhere.html"
    assert subprocess.check_output([KILTER, "report", out, "--out", report], text=True) == f"{report}\n"
    shutil.rmtree(out)
    browser.open(report.as_uri())
    assert browser.text("#state") == "Done"
    assert browser.run(CURVE_POINTS) == result["steps"]
    assert f"test mse {result['test']['mse']:.4g}" in browser.text("#epochs")
    assert [request for request in browser.requests if not request.startswith("data:")] == [report.as_uri()]


def test_the_report_shows_the_curves_of_the_test_data(browser, spawn, out, tmp_path):
    data = tmp_path / "data.csv"
    data.write_text("x,y\n" + "".join(f"{i},{int(i + i * 37 % 200 > 200)}\n" for i in range(200)))
    command = [KILTER, "train", data, "--model", "logistic", "--epochs", 20, "--out", out, "--json"]
    result = spawn(*command, "--test", data).result()
    subprocess.run([KILTER, "report", out], check=True)
    browser.open((out / "report.html").as_uri())
    assert f"AUC {result['test']['auc']:.4g}" in browser.text("#roc")
    assert browser.run("document.querySelector('#roc .teal .curve').points.length") > 50
    assert browser.run("document.querySelector('#calibration .teal .curve').points.length") == 10
    spawn(*command).result()
    assert not (out / "curves.json").exists()


def test_a_job_that_stops_early_shows_its_best_step(browser, count, out):
    count(worker=["--eval-every", 10, "--goal", 480, "--monitor", "error", "--patience", 2]).result()
    subprocess.run([KILTER, "report", out], check=True)
    browser.open((out / "report.html").as_uri())
    assert "model is that of step 30, which had the best error" in browser.text("#notices")
    assert browser.text("#epochs-note") == "by step · best at 30"
    assert "valid error 320" in browser.text("#epochs")
    assert browser.run("document.querySelector('#epochs .violet .curve').points.length") == 5


def test_it_asks_for_the_token_and_says_when_the_job_is_gone(browser, count, out, gate):
    gate.hold_after(5)
    job = count(KILTER_TOKEN=TOKEN)
    url = url_of(out)
    browser.open(url)

    def enter(token):
        browser.wait("!document.querySelector('#login').hidden")
        assert "step" not in browser.text("body")
        browser.run(f"token.value = {json.dumps(token)}; document.querySelector('#login button').click()")

    enter("wrong")
    browser.wait_for_text("#refusal", "not this job's token")
    enter(TOKEN)
    browser.wait(f"{CURVE_POINTS} == 5")
    assert not any(TOKEN in request for request in browser.requests)
    job.end()
    browser.wait_for_text("#notices", "has not answered since")
    assert browser.run(CURVE_POINTS) == 5
    assert fetch(url).status == 0


def test_the_link_of_kilter_page_carries_the_token_and_pods_go_by_their_names(browser, count, out, gate):
    gate.hold_after(5)
    count(KILTER_TOKEN=f"{TOKEN}&+%")
    url = url_of(out)
    environment = {**os.environ, "KILTER_TOKEN": f"{TOKEN}&+%"}
    link = subprocess.check_output([KILTER, "page", out], env=environment, text=True).strip()
    browser.call("Page.navigate", url=link)
    browser.wait(f"location.href == {json.dumps(url)} && document.readyState == 'complete'")
    browser.wait(f"{CURVE_POINTS} == 5")
    pods = json.dumps([{"role": "worker", "pid": 8, "host": f"job-worker-{i}"} for i in range(2)])
    names = "[...document.querySelectorAll('#processes .dot small')].map(name => name.textContent)"
    assert browser.run(f"showProcesses({{status: {{processes: {pods}}}}}); {names}") == [
        "job-worker-0",
        "job-worker-1",
    ]


def test_a_stalled_job_says_who_waits_for_whom_and_what_to_do(browser, count, out, gate):
    gate.hold_after(7)
    job = count()
    browser.open(url_of(out))
    gate.advance(out, 7)
    [worker] = gate.held()
    browser.wait_for_text("#notices", f"for worker {worker}, for its slots")
    assert browser.text("#notices").startswith("Step 8 has waited")
    assert "kill it" in browser.text("#notices")
    assert browser.text("#state") == "Stalled"
    assert status(out)["stalled_seconds"] >= 10
    shown = subprocess.check_output([KILTER, "status", out], text=True).splitlines()
    assert shown[0].startswith("stalled: step 7/189")
    assert shown[1].endswith(f"waiting for worker {worker}, for its slots")
    assert shown[2].startswith("what to do: ")
    wait_for(lambda: "kill it" in job.stderr, "advice in the log")
    gate.open()
    browser.wait_for_text("#state", "Done")
    assert browser.text("#notices") == ""
