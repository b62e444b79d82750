"""Under a ulimit or in a control group, a command gives the same result or names the limit."""

import contextlib
import os
import re
from pathlib import Path

import pytest
from jobs import CONCRETE, COUNTING, KILTER, model_of, pids, wait_for

pytestmark = pytest.mark.slow  # a sanitizer reserves terabytes of addresses, and has threads of its own

MIB = 1 << 20
TRAIN = [KILTER, "train", CONCRETE, "--model", "mlp", "--epochs", 1, "--quiet", "--json"]
SHORT_JOB = ["--quiet", "--json", "--", COUNTING, "--epochs", 1, "--knot", "--table"]


def address_space(pid):
    return int(re.search(r"VmSize:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


@pytest.fixture
def least_mib(spawn):
    """The least `ulimit -v` under which the system can load the program and its libraries at all."""
    loader_failed = 127
    return next(
        mib
        for mib in range(16, 512, 4)
        if spawn("prlimit", f"--as={mib * MIB}", KILTER, "--version").wait() not in (loader_failed, -11)
    )


def outcome(process, remedy):
    """True if it worked. Otherwise it must have named the limit, and nothing else."""
    if process.wait() == 0:
        return True
    assert process.wait() == 1, process.stderr
    assert remedy in process.stderr
    assert not re.search("--listen|--advertise|died of signal|damaged|still trying", process.stderr)
    return False


@pytest.mark.parametrize(("option", "flag"), [("as", "-v"), ("data", "-d")])
def test_train_and_predict_give_the_same_or_run_out_of_memory(spawn, tmp_path, out, least_mib, option, flag):
    spawn(*TRAIN, "--out", out).result()
    predict = [KILTER, "predict", out, CONCRETE]
    predictions = spawn(*predict)
    assert predictions.wait() == 0
    worked = []
    for more_mib in 2, 8, 16, 32, 64:
        mib = more_mib + (least_mib if option == "as" else 0)
        limited, folder = ["prlimit", f"--{option}={mib * MIB}"], tmp_path / str(mib)
        remedy = f"out of memory: raise `ulimit {flag}`, which is {mib << 10} KiB"
        worked.append(outcome(spawn(*limited, *TRAIN, "--out", folder), remedy))
        assert not worked[-1] or model_of(folder) == model_of(out)
        again = spawn(*limited, *predict)
        assert not outcome(again, remedy) or again.stdout == predictions.stdout
    assert (worked[0], worked[-1]) == (False, True)


def test_run_gives_the_same_or_runs_out_of_memory(spawn, tmp_path, calm, least_mib):
    worked = []
    for mib in [*range(least_mib, least_mib + 16, 2), least_mib + 64]:
        folder = tmp_path / str(mib)
        job = spawn("prlimit", f"--as={mib * MIB}", KILTER, "run", "--out", folder, *SHORT_JOB)
        worked.append(outcome(job, f"out of memory: raise `ulimit -v`, which is {mib << 10} KiB"))
        assert not worked[-1] or model_of(folder) == calm(*SHORT_JOB[4:])
    assert (worked[0], worked[-1]) == (False, True)


def test_a_server_with_no_room_for_a_push_is_not_taken_for_unreachable(spawn, roles, out, least_mib):
    master = roles.start("master")
    limit = (least_mib + 60) * MIB  # the weights fit, but not beside the push that initialises them
    server = spawn("prlimit", f"--as={limit}", KILTER, "pserver", **roles.environment)
    roles.worker("--records", 10_000_000, "--batch-size", 5_000_000, "--slots", 2, "--epochs", 1)
    said = f"a server is out of memory: raise `ulimit -v`, which is {limit >> 10} KiB"
    assert server.refusal(1).endswith(said)
    assert master.refusal(1).endswith(said)


def test_a_large_ulimit_for_the_stack_is_not_spent_on_each_thread(spawn, roles, out, least_mib):
    roles.start("master")
    limits = f"--stack={1024 * MIB}", f"--as={4096 * MIB}"
    server = spawn("prlimit", *limits, KILTER, "pserver", **roles.environment)
    wait_for(lambda: pids(out, "pserver") or not server.running)
    assert address_space(server.pid) < (least_mib + 32) * MIB


def test_run_gives_the_same_or_runs_out_of_descriptors(spawn, tmp_path, calm):
    worked = []
    for count in 8, 16, 20, 24, 28, 32, 40, 128:
        folder = tmp_path / str(count)
        job = spawn(
            "prlimit", f"--nofile={count}", KILTER, "run", "--workers", 2, "--out", folder, *SHORT_JOB
        )
        worked.append(outcome(job, f"raise `ulimit -n`, which is {count}"))
        assert not worked[-1] or model_of(folder) == calm(*SHORT_JOB[4:])
    assert (worked[0], worked[-1]) == (False, True)


@pytest.fixture
def cgroup(tmp_path):
    """Makes a group with these settings below this process's own, and one with none below that. Gives the
    start of a command that runs in the latter. tests/unit/test_cgroup.c has version 2."""
    made = []

    def make(controller, settings):
        own = re.search(rf"[:,]{controller}(,[^:]*)?:(.*)", Path("/proc/self/cgroup").read_text())
        above = Path(f"/sys/fs/cgroup/{controller}{own[2]}") if own else None
        if not above or not os.access(above, os.W_OK):
            pytest.skip("no control group of version 1 can be made here")
        parent = above / f"kilter-test-{os.getpid()}-{len(made)}"
        for group in parent, parent / "step":
            group.mkdir()
            made.append(group)
        for name, value in settings.items():
            (parent / name).write_text(str(value))
        return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', made[-1]]

    def is_removed(group):
        with contextlib.suppress(OSError):  # it is busy until its last process has gone
            group.rmdir()
        return not group.exists()

    yield make
    for group in reversed(made):
        wait_for(lambda group=group: is_removed(group), f"{group} to empty")


def test_the_servers_budget_is_within_the_memory_limit_of_a_parent_group(cgroup, spawn, out):
    inside = cgroup("memory", {"memory.limit_in_bytes": 200 * MIB})
    worker = ["sh", "-c", 'echo "budget $KILTER_HOST_MEMORY" && exec "$@"', "sh", COUNTING, "--epochs", 1]
    job = spawn(*inside, KILTER, "run", "--out", out, "--", *worker)
    assert job.wait() == 0, job.stderr
    assert f"budget {140 * MIB}\n" in job.stdout


def test_the_cpu_quota_of_a_parent_group_changes_the_workers_and_not_the_model(cgroup, spawn, tmp_path, out):
    if len(os.sched_getaffinity(0)) == 1:
        pytest.skip("there is one core")
    inside = cgroup("cpu", {"cpu.cfs_period_us": 100_000, "cpu.cfs_quota_us": 90_000})
    train = [*TRAIN, "--slots", 4, "--out"]
    limited, free = (
        spawn(*inside, *train, out).result(),
        spawn(*train, tmp_path / "free", "--workers", 2).result(),
    )
    assert (len(limited["workers"]), len(free["workers"])) == (1, 2)
    assert limited["model_sha256"] == free["model_sha256"]


def test_a_worker_with_no_threads_for_its_server_fails(cgroup, spawn, roles):
    roles.start("master", "--strategy", "allreduce")
    inside = cgroup("pids", {"pids.max": 4})  # its own three, and the first of the server's three
    worker = spawn(*inside, COUNTING, **roles.environment)
    assert "this worker's server: start a thread: too many processes and threads" in worker.refusal(1)


def test_run_gives_the_same_or_runs_out_of_processes(cgroup, spawn, tmp_path, calm):
    worked = []
    for count in 1, 2, 3, 5, 8, 11, 13, 14, 15, 64:
        folder = tmp_path / str(count)
        job = spawn(*cgroup("pids", {"pids.max": count}), KILTER, "run", "--out", folder, *SHORT_JOB)
        worked.append(outcome(job, "too many processes and threads: raise "))
        assert not worked[-1] or model_of(folder) == calm(*SHORT_JOB[4:])
    assert (worked[0], worked[-1]) == (False, True)
