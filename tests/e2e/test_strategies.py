"""Where the model lives changes the traffic, as the plan says, and never the model."""

import itertools
import json
import os
import signal

import pytest
from jobs import CONCRETE, COUNTING, KILTER, KNOT, counts, holders, model_of, pids, scale, status, wait_for
from models_support import kilter, refusal

STRATEGIES = ["ps", "ps-balanced", "partitioned-ps", "uneven-partitioned-ps"]
STRATEGIES += ["allreduce", "partitioned-allreduce", "parallax"]


def plan_of(*arguments):
    """{} while there is none."""
    return json.loads(kilter("plan", *arguments, "--json").stdout or "{}")


def places(plan):
    return {entry["name"]: (entry["on"], entry["numbers"]) for entry in plan.get("placement", [])}


def has_settled_on(now, servers):
    found = [process["partitions"] > 0 for process in now["processes"] if process["role"] == "pserver"]
    return found == [True] * servers and not now["moving"]


def flags_for(strategy):
    return ["--strategy", strategy, "--workers", 3, *([] if "allreduce" in strategy else ["--servers", 2])]


@pytest.mark.parametrize(
    ("strategy", "tensors_on", "table"),
    [
        ("auto", "servers", ("servers", [1, 2])),
        ("ps", "servers", ("servers", [1])),
        ("ps-balanced", "servers", ("servers", [1])),
        ("partitioned-ps", "servers", ("servers", [1, 2])),
        ("uneven-partitioned-ps", "servers", ("servers", [1, 2])),
        ("allreduce", "workers", ("workers", [1, 2, 3])),
        ("partitioned-allreduce", "workers", ("workers", [1, 2, 3])),
        ("parallax", "workers", ("servers", [1, 2])),
    ],
)
def test_every_strategy_gives_the_same_model(count, calm, out, gate, strategy, tensors_on, table):
    gate.hold_after(0)
    job = count(*flags_for(strategy), worker=KNOT)
    wait_for(lambda: len(gate.held()) == 3)
    gate.advance(out, 20)
    wait_for(lambda: places(plan_of(out)).get("table") == table and not status(out)["moving"])
    gate.open()
    result = job.result()
    assert sum(worker["slots"] > 0 for worker in result["workers"]) == 3
    assert model_of(out) == calm(*KNOT)
    assert [places(plan_of(out))[name][0] for name in ("counts", "knot")] == [tensors_on] * 2


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_gives_the_same_model_under_chaos(count, calm, out, gate, strategy):
    gate.hold_after(150)
    job = count(*flags_for(strategy), "--chaos", "400ms", worker=[*KNOT, "--sleep-ms", 2])
    wait_for(lambda: job.stderr.count("chaos: killing") >= 5 or not job.running)
    gate.open()
    assert sum(job.result()["restarts"].values()) >= 4
    assert model_of(out) == calm(*KNOT)


def test_all_reduce_has_no_servers_and_loses_no_step_with_a_worker(count, calm, out, gate):
    gate.hold_after(20)
    job = count("--workers", 3, "--strategy", "allreduce", "--checkpoint-interval", "1h", worker=KNOT)
    for step in 20, 60, 100:
        gate.advance(out, step)
        wait_for(
            lambda: len(holders(out)) == 3 and status(out)["replicas"] == 2 and not status(out)["moving"]
        )
        assert set(holders(out)) == set(pids(out, "worker"))
        victim = holders(out)[0]
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda: victim not in holders(out))  # noqa: B023
    gate.open()
    recoveries = job.result()["recoveries"]
    assert [(entry["role"], entry["steps_replayed"]) for entry in recoveries] == [("worker", 0)] * 3
    assert model_of(out) == calm(*KNOT)


def test_all_reduce_takes_a_server_on_and_lets_it_go_again(count, out, gate):
    gate.hold_after(1)
    count("--workers", 2, "--strategy", "allreduce", worker=[*KNOT, "--epochs", 100])
    gate.advance(out, 1)
    for servers in 1, 0:
        scale(out, "--servers", servers)
        gate.creep_until(out, lambda now, servers=servers: has_settled_on(now, servers))
    assert status(out)["recoveries"] == []


def test_all_reduce_pauses_without_workers_and_a_new_master_knows_its_checkpoint(count, out, gate):
    gate.hold_after(20)
    job = count("--workers", 2, "--strategy", "allreduce", worker=KNOT)
    gate.advance(out, 20)
    scale(out, "--workers", 0)
    gate.creep_until(out, lambda now: now["state"] == "paused" and len(now["processes"]) == 1)
    step, [master] = status(out)["step"], pids(out, "master")
    os.kill(master, signal.SIGKILL)
    wait_for(lambda: pids(out, "master") not in ([], [master]))
    wait_for(lambda: status(out)["state"] == "paused")
    assert job.end(signal.SIGINT) == 130
    assert f"stopped with a checkpoint of step {step}:" in job.stderr
    assert json.loads(job.stdout) == {"state": "stopped", "steps": step}


def test_the_plan_shows_the_servers_that_share_in_all_reduce(count, out):
    count("--workers", 2, "--servers", 1, "--strategy", "allreduce", worker=KNOT).result()
    plan = plan_of("--hosts", "192.0.2.1,192.0.2.2", out, "--servers", 1, "--strategy", "allreduce")
    assert places(plan)["table"] == ("workers", [1, 2])
    assert plan["placement"][-1]["also_on_servers"] == [1]


def test_server_memory_bounds_the_servers_in_workers(count):
    job = count("--workers", 2, "--strategy", "allreduce", "--server-memory", "1K", worker=KNOT)
    assert "raise --server-memory" in job.refusal(1)


def test_all_reduce_waits_for_the_workers_that_the_model_needs(roles, out, gate):
    large = ["--records", 2_000_000, "--batch-size", 1_000_000, "--epochs", 1]  # 8 MB, and two copies
    roles.environment["KILTER_SERVER_MEMORY"] = "6M"
    master = roles.start("master", "--strategy", "allreduce", "--min-workers", 4)
    workers = [roles.worker(*large)]
    wait_for(lambda: [process.get("partitions") for process in status(out).get("processes", [])] == [None, 0])
    assert status(out)["state"] == "paused"
    workers += [roles.worker(*large) for _ in range(3)]
    assert [process.wait() for process in (master, *workers)] == [0] * 5
    assert (counts(out) == 1).all()


def test_an_edited_plan_is_followed_by_the_resumed_job(count, calm, out, gate, tmp_path):
    gate.hold_after(20)
    first = count("--workers", 2, "--servers", 3, worker=KNOT)
    gate.advance(out, 20)
    plan = wait_for(lambda: plan_of(out))
    first.end(signal.SIGINT)
    wanted = {"counts": ("servers", [3]), "knot": ("workers", [1, 2]), "table": ("servers", [1, 2])}
    for entry in plan["placement"]:
        entry["on"], entry["numbers"] = wanted[entry["name"]]
    (tmp_path / "mine.json").write_text(json.dumps(plan))
    job = count("--workers", 2, "--servers", 3, "--strategy", tmp_path / "mine.json", worker=KNOT)
    gate.advance(out, 40)
    wait_for(lambda: places(plan_of(out)) == wanted)
    assert "at least 1, unless" in refusal("scale", out, "--servers", 0)
    (tmp_path / "mine.json").unlink()  # the next master follows it all the same
    os.kill(pids(out, "master")[0], signal.SIGKILL)
    gate.open()
    assert job.result()["restarts"]["master"] == 1
    assert places(plan_of(out)) == wanted
    assert "mine.json" in kilter("plan", out).stdout
    assert model_of(out) == calm(*KNOT)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "is no file, nor one of auto, ps,"),
        (
            '{"placement": [\n  {"name": "counts", "on": "servers",}\n]}',
            "mine.json: line 2 is not valid JSON",
        ),
        ('{"placement": [{"name": "counts", "on": "servers", "on": "workers"}]}', "duplicate object key"),
        ('\ufeff{"stratgy": "allreduce", "placement": []}', '"stratgy" is unknown'),
        ("[]", "mine.json"),
        ('{"strategy": "ring", "placement": []}', "the name of a strategy"),
        ('{"placement": [{"on": "servers"}]}', 'entry 1 of "placement" needs a "name"'),
        ('{"placement": [{"name": "counts", "on": "gpus"}]}', '"servers" or "workers"'),
        ('{"placement": [{"name": "counts", "on": "servers", "numbers": [0]}]}', "from 1 to 64"),
        ('{"placement": [{"name": "counts", "on": "servers", "number": [1]}]}', '"number" is unknown'),
        ('{"placement": [{"name": "cuonts", "on": "servers"}]}', "'cuonts', which the model does not have"),
    ],
)
def test_a_bad_strategy_is_refused(count, tmp_path, text, words):
    if text:
        (tmp_path / "mine.json").write_text(text)
    job = count("--strategy", tmp_path / "mine.json")
    assert words in job.refusal(1 if "cuonts" in words else 2)  # that one only the job can find


def test_a_plan_for_a_resource_file_needs_no_job(tmp_path):
    nodes = [f"  - address: 192.0.2.{n}\n    cpus: [0]\n    network_bandwidth: 10\n" for n in (1, 2, 3, 4)]
    (tmp_path / "spec.yml").write_text("nodes:\n" + nodes[0] + "    chief: true\n" + "".join(nodes[1:]))
    job = ["--hosts", tmp_path / "spec.yml", CONCRETE, "--model", "mlp", "--hidden", "512,512", "--slots", 4]
    job += ["--numeric", "age"]  # As a category too, it would bring a table.
    plan = plan_of(*job, "--strategy", "ps")
    size = sum(entry["bytes"] for entry in plan["placement"])
    assert size == 4 * (9 * 512 + 513 * 512 + 513)
    assert [link["sent_bytes"] / size for link in plan["links"]] == pytest.approx([3, 1, 1, 1], rel=0.01)
    assert plan["predicted_step_seconds"] == pytest.approx(6 * size / 1.25e9, rel=0.01)
    assert plan_of(*job)["predicted_step_seconds"] < plan["predicted_step_seconds"] / 3
    (tmp_path / "mine.json").write_text(json.dumps(plan))
    assert places(plan_of(*job, "--strategy", tmp_path / "mine.json")) == places(plan)
    assert "192.0.2.4" in kilter("plan", *job).stdout
    assert "need --hosts" in refusal("plan", CONCRETE, "--model", "mlp")


WIDE = ["--table", "--records", 60000, "--batch-size", 15000, "--slots", 4, "--epochs", 10**4]


def start_cluster(net, spawn, out, gate, servers, *flags, megabits=None):
    """Four workers and those servers, each on a host of its own."""
    environment = {"KILTER_OUT": str(out), "KILTER_STORE": ""}
    hosts = [net.host(f"host-{n}", megabits) for n in range(4 + servers)]
    spawn(KILTER, "master", "--listen", net.switch.address, "--workers", 4, *flags, **environment)
    for host in hosts[:4]:
        spawn(*host.command(COUNTING, "--gate", gate.path, "--sleep-ms", 10, *WIDE), **environment)
    for host in hosts[4:]:
        spawn(*host.command(KILTER, "pserver", "--listen", host.address), **environment)
    return hosts


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_links_carry_the_bytes_of_the_plan(net, spawn, out, gate, strategy):
    servers = [] if "allreduce" in strategy else ["--servers", 2]
    gate.hold_after(0)
    hosts = start_cluster(net, spawn, out, gate, len(servers), "--strategy", strategy, *servers)
    steps = itertools.count(10, 10)

    def advance():
        gate.advance(out, next(steps))
        return plan_of(out).get("predicted_step_seconds") and len(gate.held()) == 4

    wait_for(lambda: len(pids(out, "worker")) == 4)
    # On a busy machine a late slot is computed twice, which no plan foresees. Some stretch has none.
    for _ in range(20):
        wait_for(advance)
        before = [host.sent_bytes() for host in hosts]
        advance()
        sent = {host.name: (host.sent_bytes() - old) / 10 for host, old in zip(hosts, before, strict=True)}
        planned = {link["host"]: link["sent_bytes"] for link in plan_of(out)["links"]}
        if sent == pytest.approx(planned, rel=0.1, abs=3000):  # a host with nothing still has a pulse
            assert max(planned.values()) > 300_000
            return
    pytest.fail(f"sent {sent}, planned {planned}")


@pytest.mark.slow
def test_auto_leaves_a_slow_server_and_comes_back_when_there_are_more(net, spawn, out, gate):
    start_cluster(net, spawn, out, gate, 1, megabits=100)
    wait_for(lambda: "with allreduce (measured)" in plan_of(out).get("reason", ""))
    assert plan_of(out)["strategy"] == "allreduce"
    assert len(holders(out)) == 4
    for n in range(3):
        host = net.host(f"late-{n}", 100)
        spawn(*host.command(KILTER, "pserver", "--listen", host.address, "--out", out), KILTER_STORE="")
    assert kilter("scale", out, "--servers", 4).returncode == 0
    wait_for(lambda: places(plan_of(out))["table"] == ("servers", [1, 2, 3, 4]))
