"""`kilter data` on real files, on files as people save them, and on damaged and hostile ones."""

import csv
import gzip
import io
import json
import os
import pickle
import random
import struct
import subprocess
import zipfile
import zlib
from pathlib import Path

import data_files as files
import numpy as np
import pytest
from jobs import KILTER

FASHION = Path("/usr/share/datasets/fashion-mnist")


def data(*arguments, status=0):
    done = subprocess.run([KILTER, "data", *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done


def stats(*arguments):
    result = json.loads(data("stats", "--json", *arguments).stdout)
    return result | {"by_name": {column["name"]: column for column in result["columns"]}}


def records(*arguments):
    return [
        json.loads(line) for line in data("head", "--json", "--rows=100000", *arguments).stdout.splitlines()
    ]


def refusal(*arguments, status=1):
    done = data(*arguments, status=status)
    assert done.stdout == "" and done.stderr.count("\n") == 1
    return done.stderr


@pytest.fixture
def save(tmp_path):
    def write(content, name="file"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def shared():
    if "KILTER_TEST_DATA" not in os.environ:
        pytest.skip("KILTER_TEST_DATA does not name the folder of real data files")
    return Path(os.environ["KILTER_TEST_DATA"])


def classes(result):
    label = next(column for column in result["columns"] if column["kind"] == "label")
    return {entry["text"]: entry["count"] for entry in label["classes"]}


@pytest.mark.parametrize(
    ("name", "flags", "count", "columns", "labels", "entries"),
    [
        ("housing/housing.data", [], 506, 14, None, 0),
        ("concrete/concrete.csv", [], 1030, 9, None, 0),
        ("adult/adult.data.gz", [], 32561, 15, {"<=50K": 24720, ">50K": 7841}, 8 * 32561),
        ("adult/adult.test.gz", [], 16281, 15, {"<=50K.": 12435, ">50K.": 3846}, 8 * 16281),
        ("adult/adult-train.csv", [], 32561, 15, {"0": 24720, "1": 7841}, 8 * 32561),
        ("adult/adult-test.csv", [], 16281, 15, {"0": 12435, "1": 3846}, 8 * 16281),
        ("adult/a9a", [], 32561, 2, {"-1": 24720, "+1": 7841}, 451592),
        ("adult/a9a.t", [], 16281, 2, {"-1": 12435, "+1": 3846}, 225731),
        ("categorical/insteval.csv.gz", [], 73421, 7, None, 0),
        ("categorical/diabetes130.csv.gz", [], 101766, 50, None, 40 * 101766),
        ("clicks/open-bandit.csv.gz", ["--label=click"], 40000, 10, {"0": 39793, "1": 207}, 7 * 40000),
        (
            "formats/adult-test.tfrecord.gz",
            ["--label=income"],
            9769,
            15,
            {"<=50K": 7412, ">50K": 2357},
            8 * 9769,
        ),
        ("formats/toy.tfrecord", [], 3, 9, None, 15),
        ("formats/ranking-qid.libsvm", [], 119, 2, {"0": 43, "1": 35, "2": 41}, 2261),
        ("formats/comments.libsvm", [], 6, 2, {"1.0": 2, "2.0": 2, "3.0": 1, "4.0": 1}, 8),
        ("recordio/test_recordio_creator.dat", [], 10, 1, None, 10),
        ("recordio/uci_housing_train-00000", [], 404, 2, None, 0),
    ],
)
def test_real_files_give_their_counts(shared, name, flags, count, columns, labels, entries):
    result = stats(shared / name, *flags)
    assert (result["records"], len(result["columns"]), result["entries"]) == (count, columns, entries)
    assert labels is None or classes(result) == labels


def test_real_files_give_their_sums(shared):
    adult = stats(shared / "formats/adult-test.tfrecord.gz")["by_name"]
    assert round(adult["age"]["mean"] * 9769) == 376138
    assert [adult[name]["missing"] for name in ("occupation", "workclass", "native_country")] == [
        583,
        579,
        176,
    ]
    toy = records(shared / "formats/toy.tfrecord")
    assert [record["Num_1"] for record in toy] == [1, 2, 3] and toy[-1]["Cat_set_1"] == ["y", "x", "z"]
    ratings = stats(shared / "categorical/insteval.csv.gz", "--categorical=s,d")["by_name"]
    assert (ratings["s"]["distinct"], ratings["d"]["distinct"]) == (2972, 1128)
    visits = stats(shared / "categorical/diabetes130.csv.gz", "--categorical=patient_nbr")["by_name"]
    assert [visits[f"diag_{n}"]["distinct"] for n in (1, 2, 3)] == [717, 749, 790]
    assert visits["patient_nbr"]["distinct"] == pytest.approx(71518, rel=0.05)
    table = np.loadtxt(shared / "housing/housing.data")
    scaled = (table[:, :13] - table[:, :13].mean(0)) / np.ptp(table[:, :13], axis=0)
    houses = records(shared / "recordio/uci_housing_train-00000")
    wanted = np.column_stack([scaled, table[:, 13]])[:404]
    shuffled = [[*house["0"], house["1"]] for house in houses]
    np.testing.assert_allclose(sorted(shuffled), sorted(wanted.tolist()), atol=1e-9)
    assert [r["record"] for r in records(shared / "recordio/test_recordio_creator.dat")] == list("0123456789")


@pytest.mark.skipif(not FASHION.exists(), reason="dataset-fashion-mnist is not installed")
def test_fashion_mnist():
    images = FASHION / "t10k-images-idx3-ubyte.gz"
    result = stats(images, "--label", FASHION / "t10k-labels-idx1-ubyte.gz")
    pixels = np.frombuffer(gzip.decompress(images.read_bytes()), "u1", offset=16).reshape(-1, 784)
    assert classes(result) == {str(digit): 1000 for digit in range(10)}
    np.testing.assert_allclose(result["by_name"]["image"]["mean"], pixels.mean(0))
    np.testing.assert_allclose(result["by_name"]["image"]["deviation"], pixels.std(0))


NAMES = ["size", "town", "count", "sold"]
RANDOM = random.Random(1)
ROWS = [
    [
        RANDOM.randrange(10**6) / 100,
        RANDOM.choice(["Málaga", "Le Mans", "a,b", '5" x']),
        RANDOM.choice([None, 7, 12345]) if number else 3,
        RANDOM.choice(["yes", "no"]),
    ]
    for number in range(40)
]
WANTED = [dict(zip(NAMES, row, strict=True)) for row in ROWS]


def table(number=str, missing="", header=NAMES, **dialect):
    out = io.StringIO()
    writer = csv.writer(out, **{"lineterminator": "\n", **dialect})
    writer.writerows([header] if header else [])
    writer.writerows(
        [missing if c is None else c if isinstance(c, str) else number(c) for c in row] for row in ROWS
    )
    return out.getvalue()


def european(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def zstd(content):
    """A frame of one raw block."""
    return b"\x28\xb5\x2f\xfd\x00\x38" + struct.pack("<I", len(content) << 3 | 1)[:3] + content


CLEAN = table()
FORMS = {
    "clean": CLEAN,
    "crlf": table(lineterminator="\r\n"),
    "cr": table(lineterminator="\r"),
    "no final newline": CLEAN[:-1],
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "blanks": table(delimiter=" ", missing="NA"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "decimal commas": table(lambda n: str(n).replace(".", ","), delimiter=";"),
    "blanks and decimal commas": table(lambda n: str(n).replace(".", ","), delimiter=" ", missing="NA"),
    "quoted decimal commas": table(lambda n: str(n).replace(".", ",")),
    "thousands commas": table("{:,}".format),
    "thousands points": table(european, delimiter=";"),
    "exponents": table("{:.8E}".format),
    "question marks": table(missing="?"),
    "bom": "\ufeff" + CLEAN,
    "decomposed accents": CLEAN.replace("á", "a\u0301"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n \n") + ",,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "title": "Sales, 2024\n\n" + CLEAN,
    "padded title": "Sales,,,\nExported:,today,,\n,,,\n" + CLEAN,
    "group names": "House,,Trade,\n" + CLEAN,
    "comments": "# made by hand\n" + CLEAN + "# the end\n",
    "commented header": "# " + table(delimiter=" ", missing="nan"),
    "sep line": "sep=;\n" + table(delimiter=";"),
    "code fence": "```csv\n" + CLEAN + "```\n",
    "rule": CLEAN.replace("\n", "\n---,---,-,\n", 1),
    "row numbers": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "row names as R writes them": "".join(
        f"{f'{i},' * (i > 0)}{line}\n" for i, line in enumerate(CLEAN.splitlines())
    ),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in members": gzip.compress(CLEAN.encode()[:99]) + gzip.compress(CLEAN.encode()[99:]) + bytes(9),
    "zstd in frames": zstd(CLEAN.encode()[:99]) + zstd(CLEAN.encode()[99:]),
    "joined files": CLEAN.replace("\n", "\n\ufeff" + ",".join(NAMES) + "\n"),
    "ctrl-a": table(delimiter="\1", missing="\\N"),
    "backslash escapes": table(quoting=csv.QUOTE_NONNUMERIC, doublequote=False, escapechar="\\"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_in_any_form_gives_the_clean_records(save, form):
    assert records(save(FORMS[form])) == WANTED


@pytest.mark.parametrize(
    ("text", "flags", "names", "count"),
    [
        ("1,2\n3,4\n", [], ["0", "1"], 2),
        ("1,2\n3,4\n", ["--header=yes"], ["1", "2"], 1),
        ("0,1,target\n0.5,1.5,1\n", [], ["0", "1", "target"], 1),
        ("0,1,2\n0.5,1.5,1\n", [], ["0", "1", "2"], 1),
        ("0,1,2\n5,1,1\n", [], ["0", "1", "2"], 2),
        ("?,red,yes\n2,blue,no\n3,red,no\n", [], ["0", "1", "2"], 3),
        ("colour,ok\nred,yes\nred,no\n", [], ["colour", "ok"], 2),
        ("red,yes\nblue,no\nred,no\n", [], ["0", "1"], 3),
        ("colour,ok\nred,yes\n", ["--header=no"], ["0", "1"], 2),
        ("a,a,,y\n1,2,3,4\n", [], ["a", "a#1", "2", "y"], 1),
        ("y\n1\n2\n", [], ["y"], 2),
        ("a:b\n1:2\n", ["--separator=:", "--format=csv"], ["a", "b"], 1),
        ("time n\n09:30 1\n10:45 2\n", [], ["time", "n"], 2),
        ("land,2019,2020\nA,1,2\nB,3,4\n", [], ["land", "2019", "2020"], 2),
        ("A,2019,2020\nB,2001,2007\n", [], ["0", "1", "2"], 2),
        ("My data\nx y\n1 2\n", [], ["x", "y"], 1),
        ("2024-01-31 12:30,5\n2024-02-01 13:30,6\n", [], ["0", "1"], 2),
    ],
)
def test_headers(save, text, flags, names, count):
    result = stats(save(text), *flags)
    assert (list(result["by_name"]), result["records"]) == (names, count)


@pytest.mark.parametrize(("separator", "end"), [("\t", ""), ("\t", "\t"), (",", "")])
def test_criteo_layout(save, separator, end):
    row = separator.join(["1", *["5"] * 12, "", *["68fd1e64"] * 24, "", "00001234"]) + end
    columns = stats(save(f"{row}\n" * 3))["columns"]
    assert [c["kind"] for c in columns] == ["label", *["numeric"] * 12, "categorical", *["categorical"] * 26]
    assert [columns[i]["name"] for i in (0, 13, 14, 39)] == ["label", "I13", "C1", "C26"]


def test_late_rows_have_a_say_in_a_columns_kind(save):
    result = stats(save("code,rare,y\n" + "1,,0\n" * 30000 + "V2,2.5,1\n" * 3000))["by_name"]
    assert (result["code"]["kind"], result["rare"]["kind"]) == ("categorical", "numeric")
    late = [files.example({"label": [1]})] * 12000 + [files.example({"label": [0], "late": [2]})]
    assert stats(save(files.recordio(late)))["by_name"]["late"]["missing"] == 12000


def test_folders_globs_and_shards(save, tmp_path):
    save("x,y\n1,0\n", "set/a.csv")
    save(gzip.compress(b"Y;X\n0;2\n"), "set/b.csv.gz")
    save("3,0\n", "set/deeper/c.csv")
    for name in ("empty.csv", "_SUCCESS", ".hidden", "README.md"):
        save("" if name == "empty.csv" else "not data", f"set/{name}")
    assert [record["x"] for record in records(tmp_path / "set")] == [1, 2, 3]
    assert [record["x"] for record in records(tmp_path / "set/[ab]*", tmp_path / "set/a.csv")] == [1, 2, 1]
    assert "no file matches" in refusal("stats", tmp_path / "*.none")


GOOD = "1,2\n" * 30


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "is empty"),
        (f"x,y\n{GOOD}\n12kg,2\n", "line 33: '12kg' is not a number, as the rest of column 'x' is"),
        (f"x,y\n{GOOD}1,high\n", "line 32: 'high' is not a number"),
        (f"x,y\n{GOOD}1e99,2\n", "line 32: '1e99' in column 'x' is too large"),
        (f"x,y\n{GOOD}1\n", "line 32: 1 cell where the table has 2 columns"),
        (f"x,y\n1,2,3\n{GOOD}", "line 2: 3 cells"),
        (f"1\n{GOOD}", "line 1: 1 cell"),
        (f"x,y\nm,kg\n{GOOD}", "line 2: 'm' is not a number"),
        (f'x,y\n{GOOD}"1,2\n{GOOD}', "line 32: a quote is never closed"),
        ("x;y\n1.234;2\n", "line 2: '1.234' in column 'x' may have decimals or thousands; pass --decimal"),
        ("x\ty\n5\t1\n44.720\t2\n", "line 3: '44.720' in column 'x' may have decimals or thousands"),
        ("1 1:2\n0 -3:4\n1 5:6\n", "line 2: '-3:4' is not libsvm's index:value"),
        ("1 1:2 2:2\n0 18446744073709551616:4\n", "line 2: '18446744073709551616:4'"),
        ("1,2 1:2 2:3\n", "several labels"),
        (gzip.compress(GOOD.encode())[:-6], "cut short"),
        (gzip.compress(GOOD.encode())[:-8] + bytes(8), "incorrect data check"),
        (zstd(GOOD.encode())[:-1], "cut short"),
        (
            b"PAR1\x15\x04\x15\x10\x15\x14L\x15\x02\x15\x00",
            "does not end as Parquet does",
        ),
        (b"\xfd7zXZ\0\0\4", "unxz"),
        ('[{"x": 1}]\n', "one JSON document"),
        (random.Random(1).randbytes(999), "neither UTF-8 text nor"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_bad_input_is_named(save, text, message):
    path = save(text)
    error = refusal("stats", path)
    assert str(path) in error and message in error


def test_a_workbook_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "book.csv", "w") as book:
        book.writestr("xl/workbook.xml", "<workbook/>")
    assert "(xlsx), which Kilter does not read; save the sheet as CSV" in refusal(
        "stats", tmp_path / "book.csv"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label=sld"], "did you mean 'sold'?"),
        (["--ignore=size,9"], "no column '9'; the 4 columns, numbered from 0, are size, town, count, sold"),
        (["--label=town", "--ignore=1"], "both name the column 'town'"),
        (["--format=arff"], "--format: 'arff' is not one of"),
        (["--separator=ab"], "--separator"),
    ],
)
def test_wrong_calls(save, flags, message):
    assert message in refusal("stats", save(CLEAN), *flags, status=2)


@pytest.mark.parametrize("blank", [" ", "   ", "\t"])
@pytest.mark.parametrize("width", [2, 3])
def test_decimal_commas_between_blanks_are_no_separator(save, blank, width):
    rows = [[row + column + 0.25 for column in range(width)] for row in range(30)]
    text = "".join(blank.join(map(str, row)) + "\n" for row in rows).replace(".", ",")
    assert [list(record.values()) for record in records(save(text))] == rows


def test_head_says_what_it_took_for_a_title(save):
    assert "('Sales') is taken for a title" in data("head", save("Sales\n" + CLEAN)).stderr


def test_flags_choose_columns(save):
    result = stats(save(CLEAN), "--label=SIZE", "--ignore=1", "--categorical=count")
    assert [column["kind"] for column in result["columns"]] == [
        "label",
        "ignored",
        "categorical",
        "categorical",
    ]
    assert records(save("x;y\n1.234;2\n"), "--decimal=,") == [{"x": 1234, "y": 2}]


def test_skip_bad_counts_and_reports(save):
    path = save(f"x,y\n{GOOD}oops,2\n{GOOD}1\n")
    done = data("stats", path, "--skip-bad=2", "--json")
    assert {"records": 60, "skipped": 2}.items() <= json.loads(done.stdout).items()
    assert all(part in done.stderr for part in ("skipped 2 bad records", "line 32", "line 63"))
    assert "line 63" in refusal("stats", path, "--skip-bad=1")


def test_slips_in_categories_are_remarked_on(save):
    assert "has both 'yes' and 'Yes.'" in data("stats", save("x,y\n1,yes\n2,Yes.\n3,no\n")).stderr
    assert "more than one currency" in data("stats", save("x,y\n$1.50,1\n€2,0\n£3,0\n")).stderr


def test_an_id_column_that_a_flag_keeps_is_remarked_on(save):
    path = save("id,user,y\n" + "".join(f"r{i},u{i // 2},{i % 2}\n" for i in range(200)))
    (remark,) = data("stats", path, "--categorical=id").stderr.splitlines()
    assert "column 'id' differs in nearly every record" in remark
    assert not data("stats", path, "--ignore=id").stderr


def test_libsvm(save):
    path = save("# note\n+1 qid:3 18446744073709551615:2.5 0:-1e2 # more\r\n\n-1\n")
    assert records(path) == [
        {"label": 1, "features": ["18446744073709551615:2.5", "0:-100"]},
        {"label": -1, "features": []},
    ]


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "i4", "f4", "f8"])
def test_idx(save, dtype):
    images = (np.arange(12).reshape(3, 2, 2) - 5).astype(dtype)
    path, labels = save(files.idx(images)), save(files.idx(np.array([2, 0, 1], "u1")), "labels")
    wanted = [{"image": image.ravel().tolist(), "label": y} for image, y in zip(images, "201", strict=True)]
    assert records(path, "--label", labels) == wanted
    assert "3 images, but" in refusal("stats", path, "--label", save(files.idx(np.zeros(2, "u1")), "few"))
    assert "record 3" in refusal("stats", save(files.idx(images)[:-1]), "--label", labels)


@pytest.mark.parametrize("packed", [True, False])
def test_tfrecord(save, packed):
    examples = [
        {"v": [0.5, 1.5], "label": [-3], "ids": [7, 2**40], "s": [b"a"]},
        {"s": [], "ids": [9], "label": [1], "v": [2.0, 3.0]},
    ]
    assert records(save(files.tfrecord([files.example(e, packed) for e in examples]))) == [
        {"ids": ["7", str(2**40)], "label": -3, "s": "a", "v": [0.5, 1.5]},
        {"ids": "9", "label": 1, "s": None, "v": [2, 3]},
    ]


def flip(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


def test_damaged_tfrecord(save):
    one = files.tfrecord([files.example({"x": [1], "label": [0]})])
    path = save(one + flip(one, 20) + one + one[:-1])
    assert f"record 2, offset {len(one)}: the record fails its checksum" in refusal("stats", path)
    assert {"records": 2, "skipped": 2}.items() <= stats(path, "--skip-bad=2").items()
    assert "length fails its checksum" in refusal("stats", save(one + flip(one, 0)), "--skip-bad=9")


@pytest.mark.parametrize("dialect", ["go", "fluid"])
@pytest.mark.parametrize("compressor", [0, 1, 2])
def test_recordio(save, dialect, compressor):
    strings = [b"first" * 30, b"", b"\4\3\2\1", b"last"]
    chunk = files.recordio(strings, dialect, compressor)
    assert [r["record"] for r in records(save(chunk * 2))] == [s.decode() or None for s in strings] * 2
    path = save(chunk + flip(chunk, 33) + chunk)
    assert f"record 5, offset {len(chunk)}: the chunk fails its checksum" in refusal("stats", path)
    assert {"records": 8, "skipped": 4}.items() <= stats(path, "--skip-bad=4").items()
    assert "cut short" in refusal("stats", save(chunk + chunk[:-1]))


@pytest.mark.parametrize("protocol", range(6))
def test_pickles(save, protocol):
    record = {
        "array": np.array([[1.5, -2], [3, 200]], ">f4"),
        "bytes": np.array([0, 200, 255], "u1"),
        "lists": [[1, -70000], (True, 2**40, 0)],
        "pairs": [(2**64 - 1, 0.5)],
        "text": "é\\中\n",
        "none": None,
        "label": np.float64(2.5),
    }
    plain = {
        "array": [1.5, -2, 3, 200],
        "bytes": [0, 200, 255],
        "lists": [1, -70000, 1, 2**40, 0],
        "label": 2.5,
    }
    wanted = record | plain | {"pairs": [f"{2**64 - 1}:0.5"]}
    assert records(save(files.recordio([pickle.dumps(record, protocol)]))) == [wanted]


def test_pickles_run_no_code_and_cannot_explode(save, tmp_path):
    good, mark = pickle.dumps((1, 2)), tmp_path / "ran"
    error = refusal("stats", save(files.recordio([good, f"cos\nmkdir\n(V{mark}\ntR.".encode()])))
    assert "record 2, offset 0: the pickle calls os.mkdir" in error and not mark.exists()
    nest = [1]
    for _ in range(12):
        nest = [nest] * 10
    assert "repeats its parts" in refusal("stats", save(files.recordio([good, pickle.dumps((nest, 2))])))


def understood(*arguments):
    return stats(*arguments)["columns"], records(*arguments)


@pytest.mark.parametrize("compressor", ["none", "snappy", "gzip"])
def test_converted_data_reads_as_its_source(save, tmp_path, compressor):
    labels = save(files.idx(np.arange(3, dtype="u1")), "labels")
    sources = [
        (FORMS["thousands points"], ["--label=size", "--categorical=count"]),
        (FORMS["row numbers"], []),
        ("+1 1:2 18446744073709551615:0.1\n-1\n-1 3:1\n", []),
        (files.idx(np.arange(12, dtype="u1").reshape(3, 4)), ["--label", labels]),
        (
            files.tfrecord(
                [files.example({"label": [n], "v": [0.1, 2.0], "z": [b"\xff"] * n}) for n in range(3)]
            ),
            [],
        ),
    ]
    for number, (content, flags) in enumerate(sources):
        source, out = save(content), f"{tmp_path}/out{number}/"
        data("convert", source, *flags, "--out", out, "--shards=3", "--compressor", compressor)
        assert sorted(os.listdir(out)) == ["part-00000", "part-00001", "part-00002"]
        assert understood(out) == understood(source, *flags)


def test_python_reads_what_convert_writes(save, tmp_path):
    data("convert", save(CLEAN), "--out", tmp_path / "t", "--compressor=gzip", "--chunk-records=7")
    assert [pickle.loads(r) for r in files.read_recordio((tmp_path / "t-00000").read_bytes())] == WANTED
    data("convert", save(files.idx(np.ones((1, 4), "u1"))), "--out", tmp_path / "i", "--compressor=none")
    image = pickle.loads(files.read_recordio((tmp_path / "i-00000").read_bytes())[0])["image"]
    assert image.dtype == "u1" and image.tolist() == [1] * 4


def test_convert_copies_recordio_and_overwrites_nothing(save, tmp_path):
    originals = [pickle.dumps((np.arange(3.0), n), 0) for n in range(5)]
    flags = ["--out", tmp_path / "s", "--shards=2", "--compressor=none"]
    data("convert", save(files.recordio(originals, "fluid", 1)), *flags)
    assert "exists already" in refusal("convert", save(CLEAN), *flags, status=2)
    assert [files.read_recordio(p.read_bytes()) for p in sorted(tmp_path.glob("s-*"))] == [
        originals[:3],
        originals[3:],
    ]
    refusal("convert", save(f"{GOOD}1\n"), "--out", tmp_path / "bad")
    assert not list(tmp_path.glob("bad*"))


def gzip_of(megabyte, count):
    return gzip.compress(megabyte) * count


def gigabyte_line(path):
    with path.open("wb") as file:
        file.write(b"x,y\n" + b"1,2\n" * 2000 + b"1,")
        file.truncate(2**30)


def chunk_bomb():
    packer = zlib.compressobj(wbits=31)
    stored = b"".join(packer.compress(bytes(2**20)) for _ in range(80)) + packer.flush()
    return files.recordio_chunk(stored, 1, compressor=2)


HOSTILE = {
    "tfrecord length": (lambda: files.with_crc(struct.pack("<Q", 2**62)), "over the limit"),
    "recordio length": (lambda: struct.pack("<5I", 0x01020304, 0, 0, 2**32 - 1, 2**32 - 1), "over the limit"),
    "recordio record length": (lambda: files.recordio_chunk(b"\xff" * 8, 1), "does not hold"),
    "snappy length": (
        lambda: files.recordio_chunk(b"\0\x09\0\0crc!\xff\xff\xff\xff\x0f", 1, compressor=1),
        "damaged",
    ),
    "idx sizes": (lambda: b"\0\0\x08\x03" + b"\xff" * 12, "header is damaged"),
    "idx count": (lambda: b"\0\0\x08\x01\xff\xff\xff\xff\1", "cut short"),
    "gigabyte line": (None, "a line is longer than the limit"),
    "gigabyte line, gzip": (lambda: gzip_of(b"1," * 2**19, 1024), "a line is longer than the limit"),
    "gzip bomb of zeros": (lambda: gzip_of(bytes(2**20), 4096), "neither UTF-8 text"),
    "gzip bomb of rows": (
        lambda: gzip_of(b"1234567," * 127 + b"1234567\n", 1) + gzip_of(b"\n" * 2**20, 4096),
        "bomb",
    ),
    "zstd bomb": (
        lambda: b"\x28\xb5\x2f\xfd\x00\x38" + b"\x02\x00\x10a" * 10**5,
        "a line is longer than the limit",
    ),
    "chunk bomb": (chunk_bomb, "unpacks to more than the limit"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_files_are_refused_in_little_memory(tmp_path, case):
    make, message = HOSTILE[case]
    path = tmp_path / "file"
    if make:
        path.write_bytes(make())
    else:
        gigabyte_line(path)
    sanitized = b"__asan_init" in KILTER.read_bytes()  # its shadow memory counts against any cap
    cap = "" if sanitized else "ulimit -d 262144; "
    command = ["sh", "-c", cap + 'exec "$@"', "sh", KILTER, "data", "stats", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and message in done.stderr, done.stderr
