"""Data in a bucket, and parsed records that are kept in one."""

import gzip
import random
import threading

import pytest
from jobs import KILTER, model_of, wait_for
from test_data import records, refusal, stats
from test_data_parquet import clicks, tools  # noqa: F401
from test_data_reading import kilter

# ruff: noqa: F811

READ_BATCHES = KILTER.parent / "tests/read_batches"
CHUNK = "GET .*kilter-segments/"


@pytest.fixture
def mirror(bucket, tmp_path):
    """Writes files both to the bucket and to a folder, and gives the two places."""

    def write(files):
        for name, content in files.items():
            path = tmp_path / "lake" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            bucket.put(name, path.read_bytes())
        return bucket.url, tmp_path / "lake"

    return write


def test_a_bucket_gives_the_files_that_a_folder_does_in_the_same_order(bucket, mirror):
    names = ["t/date=1/a", "t/date=1/b+ é", "t/date=1/c/d", "t/date=1/c.x", "t/date=1.5/a", "t/date=10/a"]
    names += ["t/date=2/[a]", "t/date=2/a", "t/date=3", "t-old/a"]
    others = ["t/_SUCCESS", "t/README.md", "t/date=1/.a.crc", "t/date=1/_temporary/a", "t/.date=4/a"]
    others += ["t/date=1/job/job.json", "t/date=1/job/spec.json", "t/date=1/job/lock"]
    url, folder = mirror(
        {name: f"n,y\n{n},0\n" for n, name in enumerate(names)} | dict.fromkeys(others, "not\0data")
    )
    bucket.put("t/date=5/", b"")
    bucket.put("t/date=1_$folder$", b"")
    for path in [
        "",
        "t",
        "t/",
        "t/date=*/",
        "t/date=*",
        "t/*/a",
        "t/date={2,1{,0}}/?",
        "t/date=2/[a]",
        "t-old/a",
    ]:
        assert records(f"{url}/{path}") == records(f"{folder}/{path}"), path
    assert len(records(url)) == len(names)
    for path, wanted in ("t/**/a", [0, 4, 5, 7]), ("**/c/", [2]), ("t/date=[12]/**/?", [0, 2, 7]):
        for place in url, folder:
            assert [record["n"] for record in records(f"{place}/{path}")] == wanted, (place, path)
    assert "several patterns" in refusal("stats", f"{url}/**/t/**/a", status=2)
    for path in ("t/date", "t/*/z"):
        assert f"no data file is at or under {url}/{path}" in refusal("stats", f"{url}/{path}")
    assert "bucket" in refusal("convert", f"{url}/t", "--out", f"{url}/shards", status=2)
    bucket.put("t/_delta_log/0.json", b"{}")
    assert "is a Delta Lake or Hudi table" in refusal("stats", f"{url}/t")


def test_a_job_is_not_put_among_its_data(bucket):
    bucket.put("t/date=1/a", b"n,y\n1,0\n2,1\n")
    for data, out in ("t", "t/"), ("t/date=*/", "t"), ("t/date=1/a", ""):
        done = kilter(
            "train", f"{bucket.url}/{data}", "--model=linear", f"--out={bucket.url}/{out}", status=2
        )
        assert "holds the data" in done.stderr
    assert bucket.keys() == ["t/date=1/a"]


def test_text_is_read_through_faults_but_not_across_versions(bucket, mirror, proxy):
    draw = random.Random(1)
    text = "n,word,y\n" + "".join(f"{n},{draw.randbytes(30).hex()},{n % 2}\n" for n in range(40000))
    url, folder = mirror({"plain": text, "packed": gzip.compress(text.encode(), 1)})
    faults = ["cut", None, "503", None, "drop"]
    proxy.choose_fault = lambda request: faults.pop() if faults and request.matches("/plain") else None
    for name in ("plain", "packed"):
        assert stats(f"{url}/{name}")["columns"] == stats(folder / name)["columns"]
    assert not faults

    def overwrite(request):
        if not request.headers.get("range", "bytes=0-").startswith("bytes=0-"):
            bucket.put("plain", text.replace("0,", "1,").encode())

    proxy.choose_fault = overwrite
    assert "changed while it was read" in refusal("stats", f"{url}/plain")


def test_only_the_columns_in_use_are_fetched(tools, mirror, proxy, tmp_path):
    draw, path = random.Random(2), tmp_path / "table"
    columns = {"x": [draw.random() for _ in range(300000)], "y": [0, 1] * 150000}
    columns["junk"] = [draw.randbytes(32) for _ in columns["x"]]
    tools.pq.write_table(tools.pa.table(columns), path, row_group_size=140000)
    url, _ = mirror({"table": path.read_bytes()})
    found = stats(f"{url}/table", "--ignore=junk", "--label=y")
    assert found["columns"] == stats(path, "--ignore=junk", "--label=y")["columns"]
    assert sum(request.reply_bytes for request in proxy.requests) < path.stat().st_size / 2


def write_days(tools, mirror, tmp_path):
    rows, files = clicks(), {}
    for day in range(5):
        tools.pq.write_table(tools.pa.Table.from_pylist(rows[day::5]), tmp_path / "day")
        files[f"clicks/date=2026-01-0{day + 1}/part-0.parquet"] = (tmp_path / "day").read_bytes()
    return mirror(files)


def test_data_and_jobs_in_a_bucket_give_the_model_of_a_folder(tools, bucket, mirror, tmp_path):
    url, folder = write_days(tools, mirror, tmp_path)
    outputs = []
    for top, out in (folder, tmp_path / "local"), (url, tmp_path / "mixed"), (url, f"{url}/clicks/job"):
        days = f"{top}/clicks/date="
        flags = "--label=clicked", "--model=deepfm", f"--valid={days}2026-01-04", f"--test={days}2026-01-05/"
        assert "and 1 more are held out" in kilter("train", f"{days}*/", *flags, "--out", out).stderr
        model = bucket.get("clicks/job/model.safetensors") if isinstance(out, str) else model_of(out)
        outputs.append((model, kilter("predict", out, f"{top}/clicks").stdout))
    assert outputs[0] == outputs[1] == outputs[2] and bucket.keys("clicks/job/data/.kilter-segments/")


def many_files(late_row=""):
    """They make three parts. A class is spelt in two ways, and the last part has a column of its own."""
    draw = random.Random(3)

    def file(n):
        rows = (
            f"{draw.random()},w{draw.randrange(9)},{draw.choice(['0', '1'] if n < 70 else ['1', '2.0', '2'])}"
            for _ in range(100)
        )
        head, end = ("new,", "1,") if n > 135 else ("", "")
        return (
            f"{head}x,word,y\n"
            + "".join(f"{end}{row}\n" for row in rows)
            + (late_row if n in (100, 130) else "")
        )

    return {f"t/{n:03}": file(n) for n in range(140)}


@pytest.fixture
def held_lead(bucket, proxy, spawn):
    """Starts a process that takes the lead, and stands still before its first part until the event is set."""
    arrived, go_on = threading.Event(), threading.Event()

    def hold(request):
        if request.matches("PUT .*/claims/0") and not arrived.is_set():
            arrived.set()
            go_on.wait()

    def start(skip_bad):
        proxy.choose_fault = hold
        command = READ_BATCHES, f"{bucket.url}/t", f"{bucket.url}/cache", skip_bad, 4
        lead = spawn(*command)
        wait_for(arrived.is_set, "the lead")
        helper = spawn(*command)
        wait_for(
            lambda: "parsed part" in helper.stderr and "part 2 of" in helper.stderr, "the helper's parts"
        )
        return lead, helper, go_on

    yield start
    go_on.set()


def test_processes_share_the_parsing(mirror, held_lead, spawn, tmp_path):
    _, folder = mirror(many_files("too,few\n"))
    lead, helper, go_on = held_lead(skip_bad=2)
    go_on.set()
    alone = spawn(READ_BATCHES, folder / "t", tmp_path / "cache", 2, 4).result()
    assert lead.result() == helper.result() == alone and alone["skipped"] == 2
    assert "other processes parsed 2 of the data's 3 parts" in lead.stderr
    assert "t/100, line 102" in lead.stderr and "t/130, line 102" in lead.stderr


def test_bad_records_are_counted_across_the_parts(mirror, held_lead):
    mirror(many_files("too,few\n"))
    lead, helper, go_on = held_lead(skip_bad=1)
    go_on.set()
    for process in (lead, helper):
        assert "t/130, line 102" in process.refusal(1) and "that makes 2 bad records" in process.refusal(1)


def test_a_lead_that_dies_is_replaced_and_finished_parts_are_kept(mirror, held_lead, spawn, tmp_path):
    _, folder = mirror(many_files())
    lead, helper, _ = held_lead(skip_bad=0)
    lead.end()
    assert helper.result() == spawn(READ_BATCHES, folder / "t", tmp_path / "cache", 0, 4).result()
    assert "other processes parsed 2 of the data's 3 parts" in helper.stderr


def test_records_that_are_damaged_or_gone_are_parsed_again(bucket, mirror, spawn):
    mirror({"t": "x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(1000))})
    command = READ_BATCHES, f"{bucket.url}/t", f"{bucket.url}/cache", 0, 4
    wanted = spawn(*command).result()
    for prefix in ("cache/.kilter-segments/", "cache/.kilter-records-", "cache/.kilter-source-"):
        (key,) = bucket.keys(prefix)
        sound = bucket.get(key)
        for damaged in (sound[:-30] + bytes([sound[-30] ^ 1]) + sound[-29:], None):
            bucket.put(key, damaged) if damaged else bucket.delete(key)
            assert spawn(*command).result() == wanted and bucket.get(key) == sound


def test_a_reader_fetches_its_own_chunks_early_and_keeps_a_bounded_number(
    bucket, mirror, proxy, spawn, tmp_path
):
    """The parsed records are too large to be shuffled whole."""
    draw = random.Random(4)
    rows = [",".join(draw.choices("abcdefgh", k=100)) + f",{n % 2}\n" for n in range(1000)]
    text = ",".join(f"c{n}" for n in range(100)) + ",y\n" + "".join(draw.choices(rows, k=90000))
    url, folder = mirror({"t": text})

    def read(slots, epochs, limit_mb):
        del proxy.requests[:]
        process = spawn(
            READ_BATCHES, f"{url}/t", f"{url}/cache", 0, slots, epochs, KILTER_DATA_CACHE_MB=str(limit_mb)
        )
        return process.result(), sum(
            request.reply_bytes for request in proxy.requests if request.matches(CHUNK)
        ) / parsed

    parsed = 90000 * (100 * 8 + 12)

    # No chunk is given out until many have been asked for, as they are only by a reader that looks ahead.
    def gather(request):
        if request.matches(CHUNK):
            asked.append(request)
            wait_for(lambda: len(asked) >= 20, "requests for further chunks")

    asked, proxy.choose_fault = [], gather
    assert 0.24 < read(slots=1, epochs=1, limit_mb=0)[1] < 0.3
    wanted = spawn(READ_BATCHES, folder / "t", tmp_path / "cache", 0, 4, 3).result()
    whole, share = read(slots=4, epochs=3, limit_mb=100)
    assert whole == wanted and share == pytest.approx(1)
    bounded, more = read(slots=4, epochs=3, limit_mb=1)
    assert bounded == wanted and more > 1.05
