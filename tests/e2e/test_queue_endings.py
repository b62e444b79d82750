"""A job on Paddle's task queue ends well only if its records were read."""

import pytest
from test_queue import END, ERROR, Trainer, letters, write

from bench.paddle import Cluster

REMEDY = "the queue is finished: an earlier run made its first 2 passes. To train afresh, end the etcd"


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_etcd()
        cluster.master = cluster.start_master()
        cluster.data = write(cluster, "data", "ab", "c")
        yield cluster


def train(cluster):
    trainer = Trainer(cluster, cluster.data)
    assert [sorted(trainer.read_pass(number)) for number in range(2)] == [letters("abc")] * 2
    return trainer


def lose_a_trainer(cluster, doomed):
    losses = cluster.master.log.count("its trainer is gone")
    assert doomed.next() in letters("ac")
    doomed.process.kill()
    cluster.master.until(lambda: cluster.master.log.count("its trainer is gone") > losses)


def test_kills_are_no_failures_of_a_task(cluster):
    for _ in range(9):
        lose_a_trainer(cluster, Trainer(cluster, cluster.data))
    train(cluster).release()
    assert "is discarded" not in cluster.master.log
    assert Trainer(cluster, cluster.data).next() == ERROR, "each lost trainer has had its replacement"


def test_a_task_that_keeps_failing_stops_every_trainer_until_it_is_mended(cluster):
    sound = cluster.data.read_bytes()
    first = Trainer(cluster, cluster.data)
    cluster.data.write_bytes(sound[:-1] + b"?")
    assert [first.next() for _ in range(3)] == [b"a", b"b", ERROR]
    assert f"a task has failed 4 times: {cluster.data}" in first.process.log
    assert "-failed-task=discard" in first.process.log
    assert Trainer(cluster, cluster.data).next() == ERROR
    cluster.data.write_bytes(sound)
    assert Trainer(cluster, cluster.data).rest() == [b"c"]


@pytest.mark.parametrize("new_master", [False, True])
def test_running_a_finished_job_again_is_an_error(cluster, new_master):
    train(cluster).release()
    if new_master:
        cluster.master.terminate()
        cluster.start_master()
    again = Trainer(cluster, cluster.data)
    assert [again.next(), again.next()] == [ERROR, ERROR]
    assert REMEDY in again.process.log
    assert again.read_pass(2) == letters("abc")


def test_a_trainer_that_was_slow_to_start_ends_well(cluster):
    slow = Trainer(cluster)
    slow.process.freeze()
    train(cluster).release()
    slow.process.thaw()
    assert slow.call("dataset", cluster.data) == 0
    assert [slow.read_pass(number) for number in range(2)] == [[], []]
    assert slow.process.log.count("joins late") == 1


def test_a_trainer_that_joins_while_another_is_still_there_ends_well(cluster):
    train(cluster)
    assert Trainer(cluster, cluster.data).next() == END


def test_a_lost_trainer_that_is_replaced_after_the_last_pass_ends_well(cluster):
    survivor = Trainer(cluster, cluster.data)
    lose_a_trainer(cluster, Trainer(cluster, cluster.data))
    assert [len(survivor.read_pass(number)) for number in range(2)] == [3, 3]
    survivor.release()
    cluster.master.kill()
    cluster.start_master()
    assert Trainer(cluster, cluster.data).next() == END
    assert Trainer(cluster, cluster.data).next() == ERROR


def test_the_run_id_decides_where_there_is_one(cluster, monkeypatch):
    monkeypatch.setenv("KILTER_RUN_ID", "second")
    early = Trainer(cluster, cluster.data)
    monkeypatch.setenv("KILTER_RUN_ID", "first")
    train(cluster).release()
    assert (Trainer(cluster, cluster.data).next(), early.next()) == (END, ERROR)
