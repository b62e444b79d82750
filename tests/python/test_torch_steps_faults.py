"""job.steps() on several workers, under faults."""

import contextlib
import os
import random
import signal

import pytest
from running import TIMEOUT, is_alive, kill, model_bytes, pids, result, until

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from clusters import FORK, cluster_in  # noqa: E402
from stepping import Script  # noqa: E402

EPOCHS, SETTINGS = 40, {"slots": 4, "seed": 3}


class Assassin:
    """As part of the job's state, it is run in the middle of each snapshot."""

    def __init__(self, out):
        self.out, self.role, self.is_armed = out, FORK.RawArray("c", 8), False

    def state_dict(self):
        if self.is_armed and (role := self.role.value.decode()):
            self.role.value = b""
            if role == "worker":
                os.kill(os.getpid(), signal.SIGKILL)
            kill(self.out, role)
        return {}

    def load_state_dict(self, _):
        self.is_armed = True


def make_script():
    return Script(lambda parameters: torch.optim.AdamW(parameters, lr=0.02), dropout=0.2)


def test_fifty_kills_change_no_byte(tmp_path):
    calm = make_script().train(EPOCHS, out=tmp_path / "calm", **SETTINGS)
    assassin, rng = Assassin(tmp_path / "job"), random.Random(1)

    def train():
        script = make_script().train(EPOCHS, cluster.on_step, [assassin], **SETTINGS)
        (tmp_path / f"outcome-{os.getpid()}").write_bytes(script.outcome())
        script.job.once(lambda: (tmp_path / f"saved-{os.getpid()}").touch())

    def living():
        return [each for each in cluster.workers if each.is_alive()]

    def refill():
        """A worker that is held in its script does not follow a new master, so only new ones are awaited."""
        for _ in range(3 - len(living())):
            cluster.start(train)
            until(lambda: cluster.workers[-1].pid in pids(cluster.out, "worker"))

    def kill_workers(victims):
        for each in victims:
            each.kill()
        for each in victims:
            each.join()

    def kill_in_a_snapshot(role):
        assassin.role.value = role.encode()
        kill_workers(living()[:1])  # Its replacement needs a snapshot.
        refill()
        cluster.allow(2)
        until(lambda: not assassin.role.value)
        until(lambda: role != "worker" or len(living()) < 3)

    def freeze_a_worker():
        victim = living()[0].pid
        os.kill(victim, signal.SIGSTOP)
        cluster.allow(4)
        cluster.reach()
        os.kill(victim, signal.SIGCONT)
        assert is_alive(victim)

    faults = [
        *[(1, lambda: kill_workers([rng.choice(living())]))] * 17,
        *[(3, lambda: kill_workers(living()))] * 3,
        *[(1, lambda: kill(cluster.out, "master"))] * 6,
        *[(1, lambda: kill(cluster.out, "pserver"))] * 6,
        *[(2, lambda role=role: kill_in_a_snapshot(role)) for role in ("worker", "master", "pserver")] * 2,
        *[(0, freeze_a_worker)] * 2,
    ]
    assert sum(kills for kills, _ in faults) == 50
    rng.shuffle(faults)
    with cluster_in(tmp_path, "--servers=2") as cluster:
        for _, fault in faults:
            refill()
            cluster.allow(5)
            cluster.reach(steps_short=2)
            fault()
        refill()
        assert cluster.finish() == 0, cluster.log

    assert [each.exitcode for each in cluster.workers if each.exitcode != -signal.SIGKILL] == [0] * 3
    assert "differ" not in cluster.log
    assert model_bytes(cluster.out) == model_bytes(tmp_path / "calm")
    assert [path.read_bytes() for path in tmp_path.glob("outcome-*")] == [calm.outcome()] * 3
    assert len(list(tmp_path.glob("saved-*"))) == 1
    assert sum(worker["slots"] > 0 for worker in result(cluster.out)["workers"]) >= 3


def test_workers_that_keep_differing_fail_the_job_and_the_tensor_is_named(tmp_path):
    def train():
        def drift(step):
            script.model[4].weight.data += os.getpid() * 1e-9
            cluster.on_step(step)

        script = make_script()
        with contextlib.suppress(kilter.JobFailedError):
            script.train(EPOCHS, drift, **SETTINGS)

    import kilter

    with cluster_in(tmp_path, "--min-workers=2") as cluster:
        cluster.start(train)
        cluster.start(train)
        assert cluster.finish() != 0
    assert "the workers keep differing in '4.weight'" in cluster.log


def test_a_call_outlives_its_worker_and_the_last_worker_leaves_a_snapshot(tmp_path):
    def die_the_first_time(name):
        with contextlib.suppress(FileExistsError), (tmp_path / name).open("x"):
            os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / f"{name}-{os.getpid()}").touch()
        return os.getpid()

    def train():
        def on_step(step):
            with (tmp_path / f"steps-{os.getpid()}").open("a") as file:
                print(step.number, file=file)
            if step.number == 2:
                script.notes["runner"] = script.job.once(lambda: die_the_first_time("within"))
            cluster.on_step(step)

        script = make_script()
        script.train(3, on_step, **SETTINGS)
        script.job.once(lambda: die_the_first_time("after"))
        assert (tmp_path / f"within-{script.notes['runner']}").exists()

    with cluster_in(tmp_path, "--checkpoint-interval=1h") as cluster:
        cluster.start(train)
        cluster.start(train)
        while len(list(tmp_path.glob("steps-*"))) < 2 and not cluster.reached.value:
            until(lambda: len(pids(cluster.out, "worker")) == 2)
        cluster.allow(6)
        cluster.reach()
        until(lambda: (tmp_path / "within").exists())
        (survivor,) = (each for each in cluster.workers if each.is_alive())
        survivor.terminate()
        cluster.allow(3)
        survivor.join(TIMEOUT)
        assert survivor.exitcode == 128 + signal.SIGTERM
        cluster.start(train)
        cluster.start(train)
        until(lambda: len(pids(cluster.out, "worker")) == 2)
        assert cluster.finish() == 0, cluster.log
    steps = {path.name: list(map(int, path.read_text().split())) for path in tmp_path.glob("steps-*")}
    last = steps[f"steps-{survivor.pid}"][-1]
    assert min(steps.get(f"steps-{each.pid}", [99])[0] for each in cluster.workers[-2:]) == last + 1
    assert sorted(each.exitcode for each in cluster.workers[-2:]) == [-signal.SIGKILL, 0]
    assert len(list(tmp_path.glob("after-*"))) == 1
