"""Paddle's task queue, through its C API and a real etcd."""

import json
import os
import select
import signal
import struct
import subprocess
import time

import pytest
from data_files import recordio

from bench.job import KILTER
from bench.paddle import PATIENCE_SECONDS, Cluster, drain, write_numbered_chunks

MASTER = KILTER.parent / "paddle/master"
END, ERROR = -2, -1


class Trainer:
    def __init__(self, cluster, *dataset, endpoints=None, address=None):
        where = ("direct", address) if address else ("etcd", endpoints or cluster.endpoints)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = cluster.start(KILTER.parent / "tests/queue_puppet", *where, **pipes)
        self.popen = self.process.popen
        if dataset:
            assert self.call("dataset", *dataset) == 0, self.process.log
            self.call("start", 0)

    def send(self, *words):
        print(*words, file=self.popen.stdin, flush=True)

    def is_waiting(self, seconds):
        return not select.select([self.popen.stdout], [], [], seconds)[0]

    def answer(self):
        """A record, or else the call's result."""
        assert not self.is_waiting(PATIENCE_SECONDS), self.process.log
        line = self.popen.stdout.readline()
        assert line, self.process.log
        code, space, record = line.rstrip("\n").partition(" ")
        return bytes.fromhex(record) if space and int(code) >= 0 else int(code or 0)

    def call(self, *words):
        self.send(*words)
        return self.answer()

    def next(self):
        return self.call("next")

    def rest(self):
        return list(iter(self.next, END))

    def read_pass(self, number):
        self.call("start", number)
        return self.rest()

    def release(self):
        self.popen.stdin.close()
        assert self.process.wait() == 0, self.process.log


@pytest.fixture
def bare(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def cluster(bare):
    bare.etcd = bare.start_etcd()
    return bare


def write(cluster, name, *chunks):
    """Each chunk is a text, whose letters are its records."""
    path = cluster.folder / name
    path.write_bytes(b"".join(recordio(letters(chunk), "go", 1) for chunk in chunks))
    return path


def letters(text):
    return [letter.encode() for letter in text]


def progress(cluster):
    return json.loads(cluster.keys("/master/state")["/master/state"])["progress"]


def serving(master):
    return master.says("the task queue is at")


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["-h"], {}, "task-timout-dur"),
        (["-task-timeout-dur=1s"], {}, "did you mean -task-timout-dur?"),
        (["-task-timout-dur=16"], {}, "'16' is not a duration"),
        (["-task-timout-dur", "1d"], {}, "'1d' is not a duration"),
        (["-ttl=08"], {}, "'08' is not a whole number"),
        (["-ttl"], {}, "needs a value"),
        (["-port=127.0.0.1:65536"], {}, "is not a port"),
        (["-log-level=loud"], {}, "'loud' is not one of"),
        ([], {"CHUNK_PER_TASK": ""}, "the variable CHUNK_PER_TASK"),
        (["-endpoints=ftp://127.0.0.1:1"], {}, "write http://"),
        (["-endpoints=http://127.0.0.1:1/a,http://127.0.0.1:1/b"], {}, "name different jobs"),
    ],
)
def test_a_wrong_flag_exits_with_2(bare, flags, variables, message):
    usual = f"-port={bare.host}:0", "-endpoints="
    master = bare.start(MASTER, *usual, *flags, env={**os.environ, **variables})
    assert master.wait() == 2
    assert message in master.log


@pytest.mark.parametrize(
    ("command", "flags", "tasks"),
    [
        ([MASTER], [], 4),
        ([MASTER], ["-chunk-per-task", "1", "--chunk-per-task=010"], 3),
        ([MASTER], ["--chunk-per-task", "0x10", "-task-timout-dur=+1h2.5m3µs4ns"], 2),
        ([MASTER], ["-chunk-per-task=-3", "--", "-chunk-per-task=20"], 20),
        ([KILTER, "master"], [], 2),
    ],
)
def test_flags_are_read_as_in_go_and_variables_only_under_the_old_name(bare, command, flags, tasks):
    address = bare.free_address()
    variables = {**os.environ, "CHUNK_PER_TASK": "5"}
    master = bare.start(*command, "-port", address, "-endpoints", "", *flags, env=variables)
    Trainer(bare, write(bare, "data", *["a"] * 20), address=address)
    master.says(f"20 chunks and {tasks} tasks")


def test_by_default_the_old_name_listens_on_port_8080_of_all_interfaces(bare):
    alone = "unshare", "--user", "--map-root-user", "--net"
    if bare.start(*alone, "true").wait():
        pytest.skip("no network namespace can be made here")
    (secret := bare.folder / "secret").write_text("not root's, for whom this user passes here")
    master = serving(bare.start(*alone, MASTER, "-endpoints=", env={"KILTER_SECRET_FILE": str(secret)}))
    with open(f"/proc/{master.popen.pid}/net/tcp") as sockets:
        assert "00000000:1F90" in sockets.read()


def test_records_come_in_order_in_every_pass_and_whole(cluster):
    odd = [b"", b"a\0b", struct.pack("<I", 0x01020304) * 6, b"z"]
    (cluster.folder / "b-1").write_bytes(recordio(odd, "fluid", 1) + recordio(odd, "go", 2))
    write(cluster, "b-0", "cd", "e")
    first = write(cluster, "first", "ab")
    trainer = Trainer(cluster)
    trainer.send("dataset", first, cluster.folder / "none-*", cluster.folder / "b-*", first)
    trainer.process.says("etcd names no master; still trying")
    master = cluster.start_master("-chunk-per-task=4")
    assert trainer.answer() == 0
    for number in range(3):
        assert trainer.read_pass(number) == [*letters("abcde"), *odd, *odd, *letters("ab")]
    assert trainer.read_pass(1) == []
    assert "4 files, 6 chunks and 2 tasks" in master.log
    assert "no file matches" in master.log
    assert f"at {cluster.keys('/master/addr')['/master/addr'].decode()}\n" in master.log
    trainer.release()


def test_only_the_first_good_data_set_counts(cluster):
    cluster.start_master()
    trainer = Trainer(cluster)
    (cluster.folder / "text").write_text("these are not records at all")
    for paths, message in ([], "no dataset"), (["none-*"], "no valid dataset"), (["text"], "text, offset 0"):
        assert trainer.call("dataset", *(cluster.folder / path for path in paths)) == ERROR
        assert message in trainer.process.log
    assert trainer.next() == ERROR
    assert trainer.call("dataset", write(cluster, "one", "a")) == 0
    assert trainer.call("dataset", write(cluster, "two", "b")) == 0
    assert "two is not used" in trainer.process.log
    assert trainer.read_pass(0) == [b"a"]


def test_the_pass_advances_when_its_last_task_is_discarded_and_failures_start_afresh(cluster):
    master = cluster.start_master("-task-timeout-max=1", "-failed-task=discard")
    trainer = Trainer(cluster, data := write(cluster, "data", "a"))
    data.unlink()
    for number in range(2):
        assert trainer.read_pass(number) == []
        master.says(f"pass {number} is over: 0 tasks done, 1 discarded")
    assert master.log.count(f"{data}, offset 0) returns to the queue") == 2
    assert master.log.count(f"{data}, offset 0) is discarded") == 2


def test_a_task_is_finished_only_when_its_records_were_consumed(cluster):
    cluster.start_master()
    data = write(cluster, "data", "ab", "cd")
    doomed = Trainer(cluster, data)
    assert [doomed.next() for _ in range(4)] == letters("abcd")
    doomed.process.kill()
    assert Trainer(cluster, data).rest() == letters("cd")


def test_a_released_task_returns_and_is_no_failure(cluster):
    cluster.start_master("-task-timeout-max=0")
    data = write(cluster, "data", "ab")
    leaver = Trainer(cluster, data)
    assert leaver.next() == b"a"
    leaver.release()
    assert Trainer(cluster, data).rest() == letters("ab")


def test_unreadable_tasks_are_failed_and_reported_and_give_no_records(cluster):
    master = cluster.start_master("-chunk-per-task=2", "-failed-task=discard")
    names = "flipped", "gone", "good", "short"
    flipped, gone, _, short = paths = [write(cluster, name, name[:2], name[2:]) for name in names]
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"?")
    short.write_bytes(short.read_bytes()[:-1])
    trainer = Trainer(cluster, *paths)
    gone.unlink()
    assert trainer.rest() == letters("good")
    assert "pass 0 lacks 3 discarded tasks" in trainer.process.log
    assert master.log.count("returns to the queue") == 9
    for cause in "fails its checksum", "No such file", "cut short":
        assert any("is discarded" in line and cause in line for line in master.log.splitlines())


def test_a_length_in_a_header_is_not_trusted(cluster):
    master = cluster.start_master("-task-timeout-max=0")
    (huge := cluster.folder / "huge").write_bytes(struct.pack("<5I", 0x01020304, 0, 0, 0xFFFFFFF0, 1))
    (long := cluster.folder / "long").write_bytes(struct.pack("<5I", 0x01020304, 0, 0, 30 << 20, 1))
    assert Trainer(cluster).call("dataset", huge) == ERROR
    assert Trainer(cluster, long).next() == ERROR
    assert "over the limit" in master.log
    assert "cut short" in master.log


def test_a_stale_holder_cannot_finish_the_attempt_of_another(cluster):
    master = cluster.start_master("-task-timout-dur=3s")
    data = write(cluster, "data", "a")
    stale = Trainer(cluster, data)
    assert stale.next() == b"a"
    stale.process.freeze()
    master.says("has been silent")
    holder = Trainer(cluster, data)
    assert holder.next() == b"a"
    stale.process.thaw()
    stale.send("next")
    assert stale.is_waiting(0.7)
    holder.process.kill()
    assert stale.answer() == b"a"


def test_a_slow_trainer_keeps_its_task(cluster):
    master = cluster.start_master("-task-timout-dur=3s")
    data = write(cluster, "data", "ab")
    slow, idle = Trainer(cluster, data), Trainer(cluster, data)
    assert slow.next() == b"a"
    idle.send("next")
    master.says("its trainer lives, and keeps it")
    assert slow.rest() == [b"b"]
    assert idle.answer() == END


def test_an_idle_trainer_waits_and_takes_the_last_task_from_a_dead_one_at_once(cluster):
    cluster.start_master("-task-timout-dur=20m")
    data = write(cluster, "data", "a", "b")
    doomed, idle = Trainer(cluster, data), Trainer(cluster, data)
    assert (doomed.next(), idle.next()) == (b"a", b"b")
    idle.send("next")
    assert idle.is_waiting(0.3)
    doomed.process.kill()
    assert (idle.answer(), idle.next()) == (b"a", END)


@pytest.mark.threads
def test_a_restarted_master_knows_who_holds_what_and_who_saves(cluster):
    master = cluster.start_master()
    data = write(cluster, "data", "a", "bc", "d", "e")
    holder, doomed = Trainer(cluster, data), Trainer(cluster, data)
    assert [holder.next(), holder.next(), doomed.next()] == letters("abd")
    assert doomed.call("save", 600_000, "doomed") == 1
    master.kill()
    doomed.process.kill()
    master = cluster.start_master("-chunk-per-task=2")
    assert holder.call("save", 600_000, "holder") == 0
    assert holder.rest() == letters("ced")
    assert "resuming pass 0 with 3 of 4 tasks left" in master.log
    assert "-chunk-per-task stays 1" in master.log
    assert master.log.count("returns to the queue") == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_standby_does_not_wait_for_the_lease_of_a_master_that_is_gone(cluster, how):
    leader = serving(cluster.start_master("-ttl=3600"))
    standby = cluster.start_master()
    standby.says("standing by")
    trainer = Trainer(cluster, write(cluster, "data", "a", "b"))
    assert trainer.next() == b"a"
    leader.popen.send_signal(how)
    assert trainer.rest() == [b"b"]
    assert standby.terminate() == 128 + signal.SIGTERM
    assert not cluster.keys("/master/lock")


def test_a_frozen_master_is_replaced_and_writes_nothing_afterwards(cluster):
    frozen = serving(cluster.start_master("-ttl=2"))
    trainer = Trainer(cluster, write(cluster, "data", "a", "b"))
    assert trainer.next() == b"a"
    frozen.freeze()
    cluster.start_master()
    assert trainer.rest() == [b"b"]
    before = cluster.keys("/master/")
    frozen.thaw()
    assert frozen.wait() == 1
    assert "another master has taken over" in frozen.log
    assert cluster.keys("/master/") == before


def test_nothing_is_acknowledged_without_etcd_and_an_empty_etcd_is_filled_again(cluster):
    master = cluster.start_master()
    trainer = Trainer(cluster, write(cluster, "data", "a", "b", "c"))
    assert trainer.next() == b"a"
    cluster.etcd.kill()
    trainer.send("next")
    master.says("no task is given out until etcd answers")
    assert trainer.is_waiting(0.3)
    cluster.start_etcd("empty")
    assert trainer.answer() == b"b"
    master.kill()
    cluster.start_master()
    assert trainer.rest() == [b"c"]


def test_a_master_without_etcd_repeats_the_pass_after_a_restart(bare):
    address = bare.free_address()
    master = bare.start_master("-endpoints=", f"-port={address}")
    trainer = Trainer(bare, write(bare, "data", "a", "b"), address=address)
    assert trainer.rest() == letters("ab")
    assert "will end with this process" in master.log
    master.kill()
    bare.start_master("-endpoints=", f"-port={address}")
    assert trainer.read_pass(1) == letters("ab")


def test_state_that_is_foreign_or_damaged_is_refused(cluster):
    master = cluster.start_master()
    Trainer(cluster, write(cluster, "data", "a")).release()
    master.kill()
    for key, message in (b"/master/data/0", "is damaged"), (b"/master/state", "written by Paddle's master"):
        cluster.call("kv/put", key=key, value=b"\x1f\x8b\x08\0")
        master = cluster.start_master()
        assert master.wait() == 1
        assert message in master.log


def test_jobs_share_one_etcd(cluster):
    trainers = {}
    for name in "", "one", "two":
        endpoints = f"{cluster.host}:1,{cluster.endpoints}/{name}"
        cluster.start_master(f"-endpoints={endpoints}")
        trainers[name] = Trainer(cluster, write(cluster, f"data-{name}", f"x{name}"), endpoints=endpoints)
    assert all(trainer.rest() == letters(f"x{name}") for name, trainer in trainers.items())


def test_renewing_the_right_to_save_cancels_its_earlier_expiry(cluster):
    cluster.start_master()
    trainer = Trainer(cluster)
    assert trainer.call("save", 1) == ERROR
    assert "trainer id is empty" in trainer.process.log
    assert [trainer.call("save", duration, "a") for duration in (100, 600_000)] == [1, 1]
    end = time.monotonic() + 0.4
    while time.monotonic() < end:
        assert trainer.call("save", 100, "b") == 0
    assert trainer.call("save", 50, "a") == 1
    trainer.process.until(lambda: trainer.call("save", 600_000, "b"))
    assert trainer.call("save", 100, "a") == 0


def test_busy_trainers_read_each_task_once_through_a_restart(cluster):
    drain(cluster, 3000, trainers=16)
    assert progress(cluster)["pass"] == 1


def test_200000_tasks_are_stored_in_small_values_and_restored(cluster):
    """The benchmark `queue` reads them all."""
    master = cluster.start_master()
    trainer = Trainer(cluster, write_numbered_chunks(cluster.folder / "data", 200_000))
    assert [trainer.next() for _ in range(3)] == [struct.pack("<Q", i) for i in range(3)]
    master.kill()
    cluster.start_master().says("resuming pass 0 with 199998 of 200000 tasks left")
    assert trainer.next() == struct.pack("<Q", 3)
    values = cluster.keys("/master/")
    assert "/master/data/1" in values
    assert max(map(len, values.values())) < 256 << 10
    assert len(values["/master/state"]) < 1000
