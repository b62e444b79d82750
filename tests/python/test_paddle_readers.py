"""kilter.recordio, kilter.cloud_reader and kilter.torch.QueueDataset."""

import collections
import os
import pickle
import signal
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import kilter
from bench.paddle import Cluster


def write(path, *chunks):
    with path.open("wb") as file:
        for records in chunks:
            payload = b"".join(struct.pack("<I", len(record)) + record for record in records)
            file.write(
                struct.pack("<5I", 0x01020304, zlib.crc32(payload), 0, len(payload), len(records)) + payload
            )
    return path


def numbers(folder, tasks, each):
    return write(
        folder / "numbers", *([pickle.dumps(t * each + i) for i in range(each)] for t in range(tasks))
    )


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_etcd()
        cluster.master = cluster.start_master()
        yield cluster


def test_the_files_that_paddle_wrote_are_read():
    if "KILTER_TEST_DATA" not in os.environ:
        pytest.skip("KILTER_TEST_DATA is not set")
    folder = Path(os.environ["KILTER_TEST_DATA"], "recordio")
    raw = list(kilter.recordio(f"{folder}/test_*.dat,{folder}/uci_housing_train-*", decode="bytes")())
    assert (b"".join(raw[:10]), zlib.crc32(b"".join(raw[10:]))) == (b"0123456789", 0x75A36568)
    records = list(kilter.recordio(folder / "uci_housing_train-00000")())
    assert (len(records), records[0][0].shape, records[0][1][0]) == (404, (13,), 36.2)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_and_arrays_come_back_as_they_were(tmp_path, protocol):
    grid = np.arange(6).reshape(2, 3)
    arrays = [
        grid,
        np.asfortranarray(grid),
        grid.astype(">f4"),
        grid > 2,
        np.array(1j),
        np.array(["a", "bc"]),
    ]
    arrays += [np.zeros((0, 3)), np.array([None, "a"], object)]
    arrays += [np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1)]
    plain = [
        None,
        2**70,
        "é",
        b"",
        b"\0\xff",
        bytearray(b"a"),
        {1, 2},
        1j,
        np.float32(2),
        collections.OrderedDict(a=1),
    ]
    record = pickle.dumps({"arrays": tuple(arrays), "plain": plain}, protocol)
    (got,) = kilter.recordio(write(tmp_path / "data", [record]))()
    assert [(type(value), value) for value in got["plain"]] == [(type(value), value) for value in plain]
    for made, array in zip(got["arrays"], arrays, strict=True):
        assert type(made) is np.ndarray
        assert made.flags.writeable
        assert (made.dtype.str[1:], made.shape, made.tolist()) == (
            array.dtype.str[1:],
            array.shape,
            array.tolist(),
        )


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_unpickling_runs_no_code_unless_asked(tmp_path):
    data = write(tmp_path / "data", [pickle.dumps(Call(os.mkdir, (str(tmp_path / "made"),)))])
    with pytest.raises(kilter.DataError, match=r"record 0 of .*data .*mkdir.*decode='pickle'"):
        list(kilter.recordio(data)())
    assert not (tmp_path / "made").exists()
    list(kilter.recordio(data, decode="pickle")())
    assert (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "record",
    [
        pickle.dumps(Call(np.ndarray, ((1,), "O", b"AAAAAAAA"))),
        pickle.dumps(Call(bytearray, (1 << 40,))),
        pickle.dumps(np.zeros(2, "i4,f4")),
        pickle.dumps(np.arange(3))[:-9],
        b"cbuiltins\nset\n(N}Vfunction\ncbuiltins\ncomplex\nstb.",
        b"text",
    ],
)
def test_other_pickles_are_refused(tmp_path, record):
    with pytest.raises(kilter.DataError, match="cannot be unpickled"):
        list(kilter.recordio(write(tmp_path / "data", [record]))())


def test_a_missing_or_damaged_file_is_an_error_and_not_the_end(tmp_path):
    with pytest.raises(kilter.DataError, match="no file matches"):
        list(kilter.recordio(tmp_path / "none-*")())
    data = write(tmp_path / "data", [b"a"], [b"b"])
    data.write_bytes(data.read_bytes()[:-1] + b"c")
    records = kilter.recordio(data, decode="bytes")()
    assert next(records) == b"a"
    with pytest.raises(kilter.DataError, match="data, offset 25: the chunk fails its checksum"):
        next(records)


def test_an_empty_record_or_a_nul_does_not_end_anything(cluster):
    data = write(cluster.folder / "data", [pickle.dumps(b"a\0b"), b""], [pickle.dumps(1)])
    reader = kilter.cloud_reader([str(data)], cluster.endpoints, 5, 64)
    assert [list(reader()) for _ in range(2)] == [[b"a\0b", None, 1]] * 2


def test_a_record_that_cannot_be_unpickled_raises_and_fails_its_task(cluster):
    with pytest.raises(kilter.DataError):
        list(kilter.cloud_reader(write(cluster.folder / "data", [b"text"]), cluster.endpoints)())
    cluster.master.says("returns to the queue: record 0 of a task cannot be unpickled")


def test_the_passes_of_a_finished_job_raise_in_a_new_process_and_in_the_same(cluster):
    data = numbers(cluster.folder, 2, 1)
    reader = kilter.cloud_reader(data, cluster.endpoints)
    assert [list(reader()) for _ in reader.passes(2)] == [[0, 1]] * 2
    script = f"import kilter; list(kilter.cloud_reader({str(data)!r}, {cluster.endpoints!r}).passes(2))"
    again = cluster.start(sys.executable, "-c", script)
    assert again.wait() == 1
    assert "ConflictError: the queue is finished" in again.log
    with pytest.raises(kilter.ConflictError, match="/A-NEW-NAME"):
        list(kilter.cloud_reader(data, cluster.endpoints).passes(2))


def test_a_process_that_was_running_during_the_last_pass_finds_no_passes_and_no_error(cluster):
    data = numbers(cluster.folder, 2, 1)
    script = f"import kilter; list(kilter.cloud_reader({str(data)!r}, {cluster.endpoints!r})())"
    assert cluster.start(sys.executable, "-c", script).wait() == 0
    assert list(kilter.cloud_reader(data, cluster.endpoints).passes(1)) == []


def test_a_replacement_trainer_joins_the_current_pass(cluster):
    data = numbers(cluster.folder, 2, 2)
    first = kilter.cloud_reader(data, cluster.endpoints)
    assert [(number, list(first.tasks())) for number in first.passes(2)] == [
        (n, [[0, 1], [2, 3]]) for n in (0, 1)
    ]
    assert list(kilter.cloud_reader(data, cluster.endpoints)()) == [0, 1, 2, 3]
    last = kilter.cloud_reader(data, cluster.endpoints)
    assert [(number, len(list(last()))) for number in last.passes(5)] == [(3, 4), (4, 4)]
    assert [reader.request_save_model(name, 600_000) for reader, name in ((first, "a"), (last, "b"))] == [
        True,
        False,
    ]


def test_leaving_a_loop_returns_the_task_and_the_next_loop_goes_on(cluster):
    reader = kilter.cloud_reader(numbers(cluster.folder, 3, 2), cluster.endpoints)
    for record in reader():
        if record == 2:
            break
    assert sorted(reader()) == [2, 3, 4, 5]


@pytest.mark.parametrize("restart", [False, True])
def test_one_thread_reads_from_two_readers_in_turn(cluster, restart):
    data = numbers(cluster.folder, 3, 2)
    first, second = (kilter.cloud_reader(data, cluster.endpoints)() for _ in range(2))
    assert (next(first), next(second)) == (0, 2)
    if restart:
        cluster.master.kill()
        cluster.start_master()
    assert (list(second), list(first)) == ([3, 4, 5], [1])


def test_a_forgotten_iterator_is_an_error_and_not_a_hang(cluster):
    reader = kilter.cloud_reader(numbers(cluster.folder, 2, 2), cluster.endpoints)
    forgotten = reader()
    assert (next(forgotten), list(reader())) == (0, [2, 3])
    with pytest.raises(kilter.UsageError, match="an earlier iterator still holds a task"):
        list(reader())
    del forgotten
    assert list(reader()) == [0, 1]


FORKS = """
import os, sys, kilter
reader = kilter.cloud_reader(sys.argv[1], sys.argv[2], decode="bytes")
local = kilter.recordio(sys.argv[1], decode="bytes")()
held, first = reader(), next(local)
next(held)
ready, tell = os.pipe()
go, begin = os.pipe()
for _ in range(4):
    if not os.fork():
        del held
        mine = reader()
        records = [next(mine)]
        os.write(tell, b"x")
        os.read(go, 1)
        for record in [*records, *mine, *(b"local" + record for record in [first, *local])]:
            os.write(1, record.hex().encode() + b"\\n")
        sys.exit()
for _ in range(4):
    os.read(ready, 1)
held.close()
os.write(begin, b"xxxx")
sys.exit(any([os.wait()[1] for _ in range(4)]))
"""


def test_forked_readers_get_each_record_whole_and_once(cluster):
    records = [b"", struct.pack("<I", 0x01020304) * 5, *(b"%d" % i for i in range(198))]
    data = write(cluster.folder / "data", *(records[i : i + 4] for i in range(0, 200, 4)))
    with (cluster.folder / "out").open("a") as out:
        forks = cluster.start(sys.executable, "-c", FORKS, data, cluster.endpoints, stdout=out)
    assert forks.wait() == 0, forks.log
    got = [bytes.fromhex(line) for line in (cluster.folder / "out").read_text().splitlines()]
    assert sorted(got) == sorted(records + [b"local" + record for record in records] * 4)


def test_ctrl_c_ends_a_wait_for_the_master(tmp_path):
    with Cluster(tmp_path) as cluster:
        script = (
            "import kilter, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
            f"list(kilter.cloud_reader('x', '{cluster.endpoints}', 0.2)())"
        )
        waiting = cluster.start(sys.executable, "-c", script)
        waiting.says("still trying")
        waiting.popen.send_signal(signal.SIGINT)
        assert waiting.wait()
        assert "KeyboardInterrupt" in waiting.log


LOADER = """
import sys, torch, kilter.torch
for options in {}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}:
    dataset = kilter.torch.QueueDataset(sys.argv[1], sys.argv[2])
    loader = torch.utils.data.DataLoader(dataset, batch_size=2, **options)
    for _ in range(2):
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(150)), options
print([(number, len(torch.cat(list(loader)))) for number in dataset.passes(8)])
loader = torch.utils.data.DataLoader(dataset)
forgotten = iter(loader)
next(forgotten)
try:
    list(loader)
except kilter.UsageError as error:
    print(error)
"""


def test_a_data_loader_gets_each_record_once_in_every_pass(cluster):
    pytest.importorskip("torch")
    trainer = cluster.start(sys.executable, "-c", LOADER, numbers(cluster.folder, 3, 50), cluster.endpoints)
    assert trainer.wait() == 0, trainer.log
    assert "[(6, 150), (7, 150)]" in trainer.log
    assert "pass 8 cannot end, since an earlier iterator" in trainer.log
