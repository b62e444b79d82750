"""Copies of users' data: converted shards appear whole, and nothing is more open than its source."""

import json
import os
import shutil
import signal
import stat
import struct

import pytest
from jobs import CONCRETE, KILTER
from models_support import kilter, refusal, train

RECORDS = 1030
LINEAR = ["--model", "linear", "--epochs", 1]


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "shards").mkdir()
    return tmp_path / "shards"


@pytest.fixture
def convert(spawn, shards, io_faults):
    def start(source=CONCRETE):
        flags = ["--out", shards / "part", "--shards", 10]
        return spawn(KILTER, "data", "convert", source, *flags, **io_faults.environment)

    return start


def assert_whole(shards):
    assert sorted(os.listdir(shards)) == [f"part-{n:05}" for n in range(10)]
    assert json.loads(kilter("data", "stats", shards, "--json").stdout)["records"] == RECORDS


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_no_shard(convert, shards, io_faults, number):
    fault = io_faults.arm("hang", "write", "*00002.*")
    process = convert()
    fault.wait()
    process.popen.send_signal(number)
    fault.clear()
    assert process.wait() == -number
    assert os.listdir(shards) == ([] if number == signal.SIGTERM else [".part.converting"])
    assert convert().wait() == 0
    assert_whole(shards)


def test_a_conversion_killed_between_two_moves_is_not_read(convert, shards, io_faults):
    io_faults.arm("kill", "rename", "*/part-00002")
    assert convert().wait() == -signal.SIGKILL
    for path in shards, shards / "part-*", shards / "part-00001":
        assert "has not finished" in refusal("data", "stats", path, status=1)
    assert convert().wait() == 0
    assert_whole(shards)


def test_a_killed_conversion_is_no_reason_to_remove_other_files(convert, shards, io_faults):
    io_faults.arm("kill", "rename", "*/part-00002")
    assert convert().wait() == -signal.SIGKILL
    (shards / "part-00001").write_text("mine")
    assert "part-00001 exists already" in convert().refusal(2)
    assert (shards / "part-00001").read_text() == "mine"


@pytest.mark.parametrize(
    ("call", "pattern"),
    [("write", "*00007.*"), ("fsync", "*00007.*"), ("close", "*00007.*"), ("rename", "*/part-00007")],
)
def test_a_full_disk_leaves_no_shard(convert, shards, io_faults, call, pattern):
    io_faults.arm("ENOSPC", call, pattern)
    assert "No space left" in convert().refusal(1)
    assert os.listdir(shards) == []


def test_two_conversions_do_not_mix(convert, shards, io_faults):
    fault = io_faults.arm("hang", "write", "*00000.*")
    first = convert()
    fault.wait()
    assert "another conversion" in convert().refusal(2)
    fault.clear()
    assert first.wait() == 0
    assert "exists already" in convert().refusal(2)
    assert_whole(shards)


def test_a_source_that_grows_meanwhile_is_not_cut_short(convert, shards, io_faults, tmp_path):
    source = shutil.copyfile(CONCRETE, tmp_path / "source.csv")
    fault = io_faults.arm("hang", "write", "*00000.*")
    process = convert(source)
    fault.wait()
    with source.open("a") as file:
        file.write(CONCRETE.read_text().splitlines()[1] + "\n")
    fault.clear()
    assert "changed while it was read" in process.refusal(1)
    assert os.listdir(shards) == []


@pytest.fixture
def source(tmp_path):
    """A file that all may read, under the usual umask."""
    before = os.umask(0o022)
    (tmp_path / "files").mkdir()
    yield shutil.copyfile(CONCRETE, tmp_path / "files/source.csv")
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def make_copies(source, out, shards):
    train(out, source, *LINEAR)
    assert kilter("data", "convert", source, "--out", shards).returncode == 0
    cached = [path for path in (out / "data").iterdir() if path.stat().st_size]
    assert cached
    return [*cached, shards / "part-00000"]


def grant_one_user(source):
    """As `setfacl -m u:12345:r` does to a 0600 file, whose mode then shows as 0640."""
    entries = [(0x01, 6, -1), (0x02, 4, 12345), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(source, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("the file system has no ACLs")


@pytest.mark.parametrize(
    ("restrict", "file_mode", "folder_mode"),
    [
        pytest.param(lambda source: None, 0o644, 0o755, id="public"),
        pytest.param(lambda source: source.chmod(0o640), 0o640, 0o750, id="group"),
        pytest.param(lambda source: source.chmod(0o600), 0o600, 0o700, id="owner"),
        pytest.param(lambda source: source.parent.chmod(0o700), 0o600, 0o700, id="in a private folder"),
        pytest.param(grant_one_user, 0o600, 0o700, id="with an ACL"),
    ],
)
def test_no_copy_is_more_open_than_its_source(source, out, shards, restrict, file_mode, folder_mode):
    restrict(source)
    assert {mode_of(path) for path in make_copies(source, out, shards)} == {file_mode}
    assert mode_of(out) == folder_mode


def test_a_copy_is_open_only_to_its_sources_group(source, out, shards):
    others = [12345] if os.geteuid() == 0 else [group for group in os.getgroups() if group != os.getegid()]
    if not others:
        pytest.skip("needs root, or a second group")
    os.chown(source, -1, others[0])
    source.chmod(0o640)
    assert {path.stat().st_gid for path in [out, *make_copies(source, out, shards)]} == {others[0]}


def test_private_test_data_makes_a_private_folder(source, out):
    private = shutil.copyfile(source, source.with_name("test.csv"))
    private.chmod(0o600)
    train(out, source, "--test", private, *LINEAR)
    assert mode_of(out) == 0o700


def test_a_cache_follows_a_source_that_is_made_private(source, out):
    train(out, source, *LINEAR)
    source.chmod(0o600)
    train(out, source, *LINEAR)
    assert [mode_of(path) for path in (out / "data").glob(".kilter-records-*")] == [0o600]


def test_a_cache_is_private_while_it_is_written(source, out, spawn, io_faults):
    source.chmod(0o600)
    out.mkdir()
    fault = io_faults.arm("hang", "write", f"{out}/data/*")
    job = spawn(KILTER, "train", source, *LINEAR, "--out", out, **io_faults.environment)
    fault.wait()
    assert [mode_of(path) & 0o077 for path in (out / "data").glob(".*.tmp")] == [0]
    fault.clear()
    assert job.wait() == 0
    assert mode_of(out) == 0o755  # It is the user's own.
