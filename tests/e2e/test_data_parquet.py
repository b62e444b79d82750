"""Parquet and JSON Lines: against the libraries that write them, and damaged or hostile."""

import csv
import datetime
import gzip
import importlib
import json
import math
import random
import struct
import subprocess
import sys
import uuid
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import parquet_files as made
import pytest
from jobs import KILTER
from test_data import flip, records, refusal, save, shared, stats  # noqa: F401
from test_data_reading import kilter, train

# ruff: noqa: F811


@pytest.fixture(scope="module")
def tools():
    script = Path(__file__).parents[2] / "scripts/parquet-tools"
    folder = subprocess.run([script, "--where"], capture_output=True, text=True, check=True).stdout.strip()
    if not Path(folder).is_dir():
        pytest.skip("scripts/parquet-tools has not installed pyarrow, Polars and DuckDB")
    sys.path.append(folder)
    load = importlib.import_module
    return SimpleNamespace(pa=load("pyarrow"), pq=load("pyarrow.parquet"), load=load)


def cells(path, *flags):
    """Gives each row's cells by column, just as the reader hands them on."""
    program = KILTER.parent / "tests/print_cells"
    done = subprocess.run([program, path, *flags], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def spelt(value):
    """Gives the cell that print_cells should print for one of pyarrow's values."""
    if isinstance(value, bool):
        return "text " + str(value).lower()
    if isinstance(value, int):
        return f"{'integer' if value < 2**63 else 'text'} {value}"
    if isinstance(value, float):
        return "real nan" if math.isnan(value) else f"real {value:.17g}"
    if isinstance(value, str | bytes):
        return "string " + (value if isinstance(value, bytes) else value.encode()).hex()
    if isinstance(value, datetime.datetime | datetime.time):
        text = str(value.replace(tzinfo=None))
        return "text " + (text.rstrip("0") if "." in text else text)
    return "text " + ("" if value is None else f"{value:f}" if isinstance(value, Decimal) else str(value))


def leaves(pa, name, kind, values, depth=0):
    """Yields each column of a nested field with its rows' lists of values, or None if it cannot be read."""
    if pa.types.is_struct(kind):
        for field in kind:
            inner = [[item and item[field.name] for item in row] for row in values]
            yield from leaves(pa, f"{name}.{field.name}", field.type, inner, depth)
    elif pa.types.is_map(kind):
        yield name, None
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        inner = [[each for item in row for each in item or []] for row in values]
        yield from leaves(pa, name, kind.value_type, inner, depth + 1)
    else:
        yield (
            name,
            None if depth > 1 else [[spelt(v) for v in row if depth or v is not None] for row in values],
        )


def check_against_pyarrow(tools, path):
    """Returns the names of the columns that cannot be read."""
    pa = tools.pa
    table, wanted = tools.pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read(), {}
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    for field, column in zip(table.schema, table.columns, strict=True):
        wanted |= leaves(pa, field.name, field.type, [[value] for value in values_of(pa, column)])
    if path.name == "int96_from_spark.parquet":  # pyarrow overflows on this time; the file's notes give it
        wanted["a"][5] = [spelt(moment(9089380393200000000, "us"))]
    unreadable = [name for name, rows in wanted.items() if rows is None]
    for count, name in enumerate(unreadable):
        error = refusal("stats", path, *(["--ignore", ",".join(unreadable[:count])] if count else []))
        assert f"column '{name}' is a" in error and f"--ignore '{name}'" in error
    got = cells(path, ",".join(unreadable))
    assert len(got) == table.num_rows and list(got[0]) == list(wanted)
    for name in wanted.keys() - unreadable:
        assert [row[name] for row in got] == wanted[name], name
    return unreadable


def values_of(pa, column):
    """Python has no type for half floats, for nanoseconds, or for years after 9999."""
    if pa.types.is_float16(column.type):
        return column.cast(pa.float64()).to_pylist()
    if pa.types.is_timestamp(column.type):
        return [
            None if ticks is None else moment(ticks, column.type.unit)
            for ticks in column.cast(pa.int64()).to_pylist()
        ]
    return column.to_pylist()


class Moment:
    def __init__(self, text):
        self.text = text

    def __str__(self):
        return self.text


def moment(ticks, unit):
    text = str(np.datetime64(ticks, unit)).replace("T", " ")
    return Moment(text.rstrip("0").rstrip(".") if "." in text else text)


def test_the_formats_own_test_files_agree_with_pyarrow(tools, shared):
    paths = sorted(shared.glob("parquet/*.parquet"))
    unreadable = {path.name: names for path in paths if (names := check_against_pyarrow(tools, path))}
    assert len(paths) == 45
    assert sorted(unreadable) == [
        "nested_lists.snappy.parquet",
        "nested_maps.snappy.parquet",
        "nullable.impala.parquet",
        "old_list_structure.parquet",
    ]


def every_type(pa, rows):
    draw = random.Random(3)

    def column(kind, make):
        return pa.array([None if draw.random() < 0.2 else make() for _ in range(rows)], kind)

    def number(bits):
        return lambda: draw.getrandbits(draw.choice([3, bits])) - draw.choice([0, 2 ** (bits - 1)]) >> 1

    def word():
        return draw.choice(["", "é", "sofa", "sofa bed", "x" * 300])

    return pa.table(
        {
            "flag": column(pa.bool_(), lambda: draw.random() < 0.5),
            "narrow": column(pa.int32(), number(32)),
            "wide": column(pa.int64(), number(64)),
            "u32": column(pa.uint32(), lambda: draw.getrandbits(32)),
            "u64": column(pa.uint64(), lambda: draw.getrandbits(64)),
            "single": column(pa.float32(), draw.random),
            "double": column(pa.float64(), draw.random),
            "word": column(pa.string(), word),
            "bytes": column(pa.binary(), lambda: draw.randbytes(draw.randrange(4))),
            "money": column(pa.decimal128(9, 2), lambda: Decimal(number(20)()).scaleb(-2)),
            "huge": column(pa.decimal256(70, 0), lambda: Decimal(number(220)())),
            "day": column(pa.date32(), lambda: draw.randrange(-700000, 2900000)),
            "clock": column(pa.time64("us"), lambda: draw.randrange(86400 * 10**6)),
            "ms": column(pa.timestamp("ms", "UTC"), number(44)),
            "ns": column(pa.timestamp("ns"), number(63)),
            "uuid": column(pa.uuid(), lambda: uuid.UUID(int=draw.getrandbits(128)).bytes),
            "tags": column(
                pa.list_(pa.string()), lambda: [draw.choice([None, word()]) for _ in range(draw.randrange(4))]
            ),
            "place": column(
                pa.struct({"town": pa.string(), "at": pa.list_(pa.float64())}),
                lambda: {"town": word(), "at": draw.choice([None, [], [1.5, 2]])},
            ),
        }
    )


DELTAS = {
    "narrow": "DELTA_BINARY_PACKED",
    "wide": "DELTA_BINARY_PACKED",
    "u64": "DELTA_BINARY_PACKED",
    "word": "DELTA_BYTE_ARRAY",
    "bytes": "DELTA_LENGTH_BYTE_ARRAY",
    "huge": "DELTA_BYTE_ARRAY",
    "flag": "RLE",
    "double": "BYTE_STREAM_SPLIT",
    "money": "BYTE_STREAM_SPLIT",
}


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "snappy", "row_group_size": 250},
        {"compression": "zstd", "data_page_version": "2.0", "dictionary_pagesize_limit": 500},
        {"compression": "gzip", "use_dictionary": False, "store_decimal_as_integer": True},
        {
            "compression": "lz4",
            "use_dictionary": False,
            "column_encoding": DELTAS,
            "write_page_checksum": True,
        },
        {
            "compression": "none",
            "use_dictionary": False,
            "column_encoding": DELTAS,
            "data_page_version": "2.0",
        },
    ],
    ids=lambda options: options["compression"],
)
def test_every_type_encoding_and_codec_agrees_with_pyarrow(tools, tmp_path, options):
    path = tmp_path / "table"
    tools.pq.write_table(every_type(tools.pa, 600), path, data_page_size=900, write_batch_size=150, **options)
    assert not check_against_pyarrow(tools, path)


def test_levels_and_codecs_that_only_old_writers_use(save):
    found = [cells(save(content)) for content in made.small_files()]
    numbers = [{"c0": [f"integer {number}"]} for number in (1, -2, 3)]
    assert found[:6] == [numbers] * 6 and found[-1] == numbers
    assert found[-3] == [numbers[0], {"c0": []}, *numbers[1:]]


def test_long_values_make_short_blocks_and_lose_no_row(tools, tmp_path):
    texts = ["x" * (100000 if 50 < i < 70 else i % 5) for i in range(9000)]
    tools.pq.write_table(tools.pa.table({"n": [[i, i] for i in range(9000)], "text": texts}), tmp_path / "t")
    assert not check_against_pyarrow(tools, tmp_path / "t")


def clicks():
    draw = random.Random(5)
    return [
        {
            "user_id": 1234567890123456780 + draw.randrange(9),
            "zip": draw.choice(["02134", "10001", "94110"]),
            "town": draw.choice(["Málaga", "Le Mans", None]),
            "price": draw.choice([None, draw.randrange(10**6) / 128]),
            "count": draw.randrange(4),
            "mobile": draw.random() < 0.5,
            "at": datetime.datetime(2026, 1, 1) + datetime.timedelta(seconds=draw.randrange(10**7)),
            "clicked": draw.randrange(2),
        }
        for _ in range(300)
    ]


def test_a_table_gives_the_same_model_in_every_format(tools, tmp_path):
    rows = clicks()
    table = tools.pa.Table.from_pylist(rows)
    with (tmp_path / "csv").open("w") as file:
        csv.writer(file).writerows(
            [rows[0], *([str(v).lower() if isinstance(v, bool) else v for v in r.values()] for r in rows)]
        )
    (tmp_path / "jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    tools.pq.write_table(table, tmp_path / "pyarrow", row_group_size=128)
    tools.load("polars").DataFrame(rows).write_parquet(tmp_path / "polars")
    with tools.load("duckdb").connect(config={"autoinstall_known_extensions": False}) as database:
        for version in ("v1", "v2"):
            options = f"format parquet, parquet_version {version}"
            source, target = tmp_path / "pyarrow", tmp_path / f"duckdb-{version}"
            database.execute(f"copy (from read_parquet('{source}')) to '{target}' ({options})")
    models = {}
    for name in ("csv", "jsonl", "pyarrow", "polars", "duckdb-v1", "duckdb-v2"):
        train(tmp_path / f"job-{name}", tmp_path / name, "--label=clicked")
        models[name] = (tmp_path / f"job-{name}/model.safetensors").read_bytes()
        predictions = kilter("predict", tmp_path / "job-csv", tmp_path / name).stdout
        assert predictions == kilter("predict", tmp_path / "job-csv", tmp_path / "csv").stdout, name
    assert [name for name, model in models.items() if model != models["csv"]] == []


@pytest.mark.parametrize("dictionary", [True, False])
def test_columns_give_the_records_that_rows_do(tools, tmp_path, dictionary):
    """Parquet is encoded a column at a time, up to a bad row, and CSV a row at a time."""
    draw = random.Random(0)
    words = ["a", "abcdefg", "abcdefgh", "abcdefghi", "x" * 40, "é", "1.5", "NA", "missing", "", None]
    rows = [
        {
            "short": draw.choice(words[:3] + words[5:]),
            "any": draw.choice(words),
            "real": draw.choice([-0.0, 0.1, -3e9, None]),
            "whole": draw.choice([-(2**40), 7, None]),
            "y": None if n == 700 else draw.choice(["yes", "no", "perhaps not"]),
        }
        for n in range(1000)
    ]
    for day, part in enumerate([rows[:300], rows[300:]]):
        text, parquet = (tmp_path / name / f"day={day}" for name in ("csv", "parquet"))
        text.mkdir(parents=True)
        parquet.mkdir(parents=True)
        with (text / "a").open("w") as file:
            csv.writer(file).writerows([part[0], *(row.values() for row in part)])
        table = tools.pa.Table.from_pylist(part)
        tools.pq.write_table(table, parquet / "a", use_dictionary=dictionary, row_group_size=250)
    for name in ("parquet", "csv"):
        flags = "--label=y", "--categorical=short,any,day", "--skip-bad=1"
        train(tmp_path / f"job-{name}", tmp_path / name, *flags)
    ours, theirs = ((tmp_path / f"job-{name}/model.safetensors").read_bytes() for name in ("parquet", "csv"))
    assert ours == theirs


def test_ids_stay_exact(tools, save, tmp_path):
    rows = [
        {"id": 1234567890123456789 - i % 2, "hash": 2**64 - 1 - i % 3, "zip": "02134", "y": i % 2}
        for i in range(12)
    ]
    schema = tools.pa.schema({"id": "int64", "hash": "uint64", "zip": "string", "y": "int8"})
    tools.pq.write_table(tools.pa.Table.from_pylist(rows, schema), tmp_path / "ids")
    for path in (tmp_path / "ids", save("".join(json.dumps(row) + "\n" for row in rows))):
        assert records(path, "--categorical=id,hash") == [
            row | {"id": str(row["id"]), "hash": str(row["hash"])} for row in rows
        ]


def test_ids_in_lists_of_one_length_stay_exact(save):
    rows = [{"seen": [2**62 + i, 2**62 + i + 1], "y": i % 2} for i in range(4)]
    seen = stats(save("".join(json.dumps(row) + "\n" for row in rows)))["by_name"]["seen"]
    assert (seen["kind"], seen["distinct"]) == ("list", 5)


def test_a_table_that_keeps_its_old_rows_is_refused(save, tmp_path):
    save(GOOD, "part-0.parquet")
    save("{}", "_delta_log/0.json")
    assert "is a Delta Lake or Hudi table" in refusal("stats", tmp_path)


def test_columns_that_are_not_used_are_not_read(tools, tmp_path):
    pa, path = tools.pa, tmp_path / "table"
    columns = {"x": [i / 8 for i in range(50)], "junk": list(range(50)), "y": [0, 1] * 25}
    columns |= {
        "props": pa.array([{"a": 1}] * 50, pa.map_(pa.string(), pa.int8())),
        "__index_level_0__": list(range(50)),
    }
    tools.pq.write_table(pa.table(columns), path, write_page_checksum=True)
    junk = tools.pq.read_metadata(path).row_group(0).column(1)
    path.write_bytes(flip(path.read_bytes(), junk.data_page_offset - 5))
    assert "column 'props' is a map" in refusal("stats", path)
    assert "column 'junk': a page fails its checksum" in refusal("stats", path, "--ignore=props")
    train(tmp_path / "job", path, "--ignore=junk,props")
    assert len(kilter("predict", tmp_path / "job", path).stdout.splitlines()) == 50


def test_a_partitioned_data_set_whose_schema_grew(tools, tmp_path):
    pa = tools.pa
    tools.pq.write_to_dataset(pa.table({"x": [0.5], "land": ["a/b"], "y": [1]}), tmp_path, ["land"])
    tools.pq.write_to_dataset(
        pa.table({"x": [1.5], "new": ["n"], "land": ["c"], "y": [0]}), tmp_path, ["land"]
    )
    tools.pq.write_table(pa.table({"x": [0.5], "y": [1]}).slice(0, 0), tmp_path / "land=c/empty.parquet")
    assert records(tmp_path) == [
        {"x": 0.5, "y": 1, "land": "a/b", "new": None},
        {"x": 1.5, "y": 0, "land": "c", "new": "n"},
    ]


def test_what_is_not_read_is_named(tools, tmp_path):
    path = tmp_path / "table"
    tools.pq.write_table(tools.pa.table({"x": [1]}), path, compression="brotli")
    assert "column 'x' is compressed with Brotli" in refusal("stats", path)
    done = subprocess.run(
        [KILTER, "data", "head", "-"], input=path.read_bytes(), capture_output=True, timeout=60
    )
    assert done.returncode and b"is a pipe" in done.stderr


ONE = made.page(1, bytes(4))
MOST = 2**31 - 1
GOOD = made.file(1, ONE)
MEGABYTE = made.dictionary(1, made.sized(bytes(2**20)))
ZEROS = gzip.compress(bytes(2**24))
HOSTILE = {
    "cut": (GOOD[:-3], "cut short"),
    "cut in the middle": (GOOD[:8] + GOOD[14:], "copy or write the file again"),
    "encrypted": (GOOD.replace(b"PAR1", b"PARE"), "encrypted"),
    "footer's size": (GOOD[:-8] + b"\xff\xff\xff\x7fPAR1", "footer is damaged"),
    "list's length": (made.wrap(b"", b"\x29\xfc\xff\xff\xff\xff\x07"), "footer is damaged"),
    "nested structs": (made.wrap(b"", b"\x15\0" + b"\x7c" * 10**5), "footer is damaged"),
    "deep schema": (made.wrap(b"", {2: [{4: b"a", 5: 1}] * 9999 + [{1: 1, 4: b"a"}]}), "footer is damaged"),
    "children": (made.wrap(b"", {2: [{4: b"a", 5: MOST}, {1: 1, 4: b"a"}]}), "footer is damaged"),
    "rows": (made.file(2**60, ONE), "claims more than the limit"),
    "a run of nulls": (
        made.file(MOST, made.page(MOST, made.sized(made.run(MOST, 0))), repetition=1),
        "claims more than the limit",
    ),
    "rows that are not there": (made.file(10**6, made.page(10**6, bytes(4))), "values are damaged"),
    "chunk's size": (made.file(1, ONE, chunk={7: 2**60}), "more bytes than the file has"),
    "page's size": (made.file(1, made.page(1, bytes(4), claims={3: 2**28})), "sizes are damaged"),
    "page's unpacked size": (made.file(1, made.page(1, bytes(4), claims={2: MOST})), "over the limit"),
    "many large pages": (
        made.file(1, made.page(1, bytes(4), codec=6, claims={2: 2**28}), codec=6, copies=50),
        "bomb",
    ),
    "dictionary's size": (made.file(1, made.dictionary(MOST, bytes(4)) + ONE), "values are damaged"),
    "a dictionary of long decimals": (
        made.file(
            1,
            made.thrift({1: 2, 2: 2**24, 3: len(ZEROS), 7: {1: 2**24, 2: made.PLAIN}})[1] + ZEROS,
            made.FIXED,
            codec=made.GZIP,
            schema={2: 1, 10: {5: {1: 76, 2: 76}}},
        ),
        "bomb",
    ),
    "dictionary's index": (
        made.file(1, made.dictionary(1, bytes(4)) + made.page(1, b"\x08\2\7", made.DICTIONARY)),
        "values are damaged",
    ),
    "string's length": (
        made.file(1, made.page(1, struct.pack("<I", MOST)), made.BYTES),
        "values are damaged",
    ),
    "count of deltas": (
        made.file(1, made.page(1, made.deltas(2**62, 1, 0), made.DELTA_LENGTH), made.BYTES),
        "values are damaged",
    ),
    "a list of megabytes": (
        made.file(
            1,
            MEGABYTE
            + made.page(
                10**5,
                made.sized(made.run(1, 0) + made.run(10**5, 1)) + made.sized(made.run(10**5, 1)) + b"\0",
                made.DICTIONARY,
            ),
            made.BYTES,
            made.REPEATED,
            chunk={5: 10**5},
        ),
        "a list is over the limit",
    ),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_damaged_and_hostile_files_are_refused_in_little_memory_and_time(save, case):
    content, message = HOSTILE[case]
    path = save(content)
    sanitized = b"__asan_init" in KILTER.read_bytes()  # its shadow memory counts against any cap
    caps = "ulimit -t 5; " + ("" if sanitized else "ulimit -d 262144; ")
    command = ["sh", "-c", caps + 'exec "$@"', "sh", KILTER, "data", "stats", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and message in done.stderr and str(path) in done.stderr, done.stderr


def test_json_lines(save):
    text = (
        '{"n": 1, "at": {"x": 0.5, "tags": ["a", null]}, "ok": true, "zip": "01"}\r\n\n'
        '\ufeff{"ok": null, "n": -9223372036854775809, "at": {"x": NaN}, "zip": "\\"NaN"}'
    )
    assert cells(save(text)) == [
        {
            "n": ["integer 1"],
            "at.x": ["real 0.5"],
            "at.tags": [spelt("a"), "text "],
            "ok": ["text true"],
            "zip": [spelt("01")],
        },
        {"ok": [], "n": [spelt("-9223372036854775809")], "at.x": [], "zip": [spelt('"NaN')]},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"x": 1, "y"', "the line is not a JSON object"),
        (b'{"x": 1, "x": 2}', "the line is not a JSON object: duplicate"),
        (b'{"x": 1} {"x": 2}', "the line is not a JSON object"),
        (b"[1, 2]", "the line is a JSON array"),
        (b'{"x": "\xe9"}', '\'{"x": "?"}\' is not UTF-8'),
        (b'{"items": [{"a": 1}]}', "column 'items' is a list of lists or of objects"),
        (b'{"x": ' + b"[" * 10**5, "the line is not a JSON object"),
        (b'{"' + b"k" * 2000 + b'": 1}', "a name is longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_of_json_is_named_and_can_be_skipped(save, line, message):
    path = save(b'{"x": 1, "y": 0}\n\n' + line + b'\n{"x": 2, "y": 1}\n')
    assert f"line 3: {message}" in refusal("stats", path)
    assert {"records": 2, "skipped": 1}.items() <= stats(path, "--skip-bad=1").items()


def test_json_that_cannot_be_read_can_be_ignored(save):
    path = save(
        '{"x": 1.5, "items": [[1]], "by_user": {"u1": 1}, "y": 0}\n{"x": 2.5, "by_user": {"u2": 1}, "y": 1}\n'
    )
    assert records(path, "--ignore=items,by_user") == [{"x": 1.5, "y": 0}, {"x": 2.5, "y": 1}]


def test_a_key_that_comes_late_is_not_the_label(save):
    columns = stats(save('{"x": 1.5, "y": 0}\n{"x": 2.5, "late": 1.5, "y": 1}\n'))["by_name"]
    assert [column["kind"] for column in columns.values()] == ["numeric", "label", "numeric"]
