"""No record is lost or merged: encodings, stray quotes, sets of files, and the sparse text formats."""

import gzip
import json
import subprocess
import zlib

import data_files as files
import pytest
from jobs import KILTER
from test_data import CLEAN, WANTED, data, records, refusal, save, shared, stats  # noqa: F401

# ruff: noqa: F811


def kilter(*arguments, status=0):
    done = subprocess.run([KILTER, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done


def train(out, *arguments):
    return kilter("train", *arguments, "--model=logistic", "--epochs=2", "--workers=1", "--out", out)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16be", "utf-32", "cp1252"])
def test_another_encoding_is_refused_until_it_is_named(save, encoding):
    path = save(gzip.compress(CLEAN.encode(encoding)))
    assert "--encoding" in refusal("stats", path)
    assert records(path, "--encoding", encoding) == WANTED


def test_text_that_does_not_decode_is_named_by_its_line(save):
    text = "n,pet\n" + "1,cat\n" * 60000 + "2,кошка\n"
    assert "line 60002: '?????' is not UTF-8" in refusal("stats", save(text.encode("cp1251")))
    assert "line 60002: the text is not ascii" in refusal("stats", save(text), "--encoding=ascii")
    assert "line 1: '???' is not UTF-8" in refusal("stats", save("вес,y\n1,2\n".encode("cp1251")))
    assert "'klingon' is not known" in refusal("stats", save(text), "--encoding=klingon", status=2)


def test_characters_may_straddle_the_pieces_that_are_converted(save):
    path = save(("n,pet\n" + "1,猫と犬\n" * 40000).encode("shift_jis"))
    (label,) = stats(path, "--encoding=shift_jis")["by_name"]["pet"]["classes"]
    assert (label["text"], label["count"]) == ("猫と犬", 40000)


@pytest.mark.parametrize(("opens", "closes"), [(0, 1), (50, 250), (300, 39999), (39999, 0)])
def test_stray_quotes_merge_no_records(save, opens, closes):
    queries = ["sofa"] * 40000
    queries[opens], queries[closes] = '"red shoes', 'monitor 27"'
    text = "query\tprice\tclicked\n" + "".join(f"{q}\t1.5\t{i % 2}\n" for i, q in enumerate(queries))
    result = stats(save(text))
    assert (result["records"], result["by_name"]["query"]["distinct"]) == (40000, 3)
    assert f"line {opens + 2}: a quote" in refusal("stats", save(text.replace("\t", ",")))


def test_rows_that_hold_no_record_are_counted(save):
    done = data("stats", save("x,y\n1,0\nx,y\n,\n-,-\n# a note\n2,1\n"), "--json")
    assert json.loads(done.stdout)["records"] == 2 and "passed over 4 rows" in done.stderr


def test_a_row_of_totals_is_no_record(save):
    rows = "town,x,y\n" + "Oslo,1.5,2\n" * 30000
    assert "line 30002: the last row looks like the table's totals" in refusal(
        "stats", save(rows + "Total,45000,6\n,,\n")
    )
    assert stats(save("brand,x,y\n" + "Shell,1.5,2\nTotal,2.5,3\n" * 5))["records"] == 10


def test_predict_gives_a_line_for_each_row(save, tmp_path):
    rows = "".join(f"{'ios' if i % 3 else 'web'},{i % 7}.5,{i % 2}\n" for i in range(60))
    train(tmp_path / "job", save("device,price,clicked\n" + rows))

    def predict(text):
        return kilter("predict", tmp_path / "job", save(text)).stdout.splitlines()

    lines = predict("device,price\nios,1\n,\nweb,2\n#promo,1\n-,-\n\nios,1\n")
    assert len(lines) == 6 and lines[0] == lines[5] and all(0 < float(line) < 1 for line in lines)
    assert predict(",\nios,1\nweb,2\n") == [lines[1], lines[0], lines[2]]
    assert predict("device,price\n") == []


def test_a_header_that_training_lacked_is_not_taken_for_a_record(save, tmp_path):
    train(tmp_path / "job", save("web,de,no\nios,de,yes\nweb,fr,no\n" * 20))
    new = save("device,country\nweb,de\nios,de\nweb,fr\n")
    assert "pass --header yes" in kilter("predict", tmp_path / "job", new, status=1).stderr
    assert len(kilter("predict", tmp_path / "job", new, "--header=yes").stdout.splitlines()) == 3


def test_columns_are_the_union_over_the_files(save, tmp_path):
    save("x,gone,y\n" + "1,a,0\n" * 12000, "days/1.csv")
    save("Y,X,new\n1,2,0.5\n", "days/2.csv")
    result = stats(tmp_path / "days")["by_name"]
    assert {name: column["missing"] for name, column in result.items()} == {
        "x": 0,
        "gone": 1,
        "y": 0,
        "new": 12000,
    }
    assert (result["y"]["kind"], result["new"]["mean"]) == ("label", 0.5)
    assert "2.csv: it lacks the column 'gone'" in data("stats", tmp_path / "days").stderr


def test_folders_give_columns(save, tmp_path):
    (tmp_path / "lr=0.1").mkdir()
    for folder in ("town=Le%20Mans", "town=Oslo", "town=__HIVE_DEFAULT_PARTITION__"):
        save("x,y\n1,0\n", f"lr=0.1/{folder}/part=0.csv")
    wanted = [{"x": 1, "y": 0, "town": town} for town in ("Le Mans", "Oslo", None)]
    assert records(tmp_path / "lr=0.1") == records(tmp_path / "lr=0.1/town=*/") == wanted
    assert stats(tmp_path / "lr=0.1")["by_name"]["y"]["kind"] == "label"
    for day in (1, 2):
        save(files.tfrecord([files.example({"label": [1]})]), f"day={day}/part")
    assert records(tmp_path / "day=*") == [{"day": 1, "label": 1}, {"day": 2, "label": 1}]


def test_one_folder_gives_a_column_that_the_parent_has(save, tmp_path):
    (tmp_path / "lr=0.1").mkdir()
    rows = [f"{i % 7}.5,{i % 2}" for i in range(40)]
    for town in "ab":
        save("\n".join(["x,y", *rows]), f"lr=0.1/town={town}/0.csv")
    spelt = save("\n".join(["x,y,town", *(f"{row},b" for row in rows)]), "spelt.csv")
    train(tmp_path / "parent", tmp_path / "lr=0.1")
    for name, source in ("folder", tmp_path / "lr=0.1/town=b"), ("file", spelt):
        said = train(tmp_path / name, source, "--from", tmp_path / "parent").stderr
        assert "only in the parent's data" not in said
    folder, file = (kilter("predict", tmp_path / name, spelt).stdout for name in ("folder", "file"))
    assert folder == file


def test_a_hive_table_has_folders_and_no_header(save, tmp_path):
    (tmp_path / "table").mkdir()
    for land in ("de", "fr"):
        part = save("0\x011\x012\x010\n1\x010\x012\x011\n" * 20, f"table/land={land}/000000_0")
    assert "80 records" in train(tmp_path / "job", tmp_path / "table").stderr
    assert len(kilter("predict", tmp_path / "job", part).stdout.splitlines()) == 40
    assert "land=VALUE" in kilter("predict", tmp_path / "job", save(part.read_bytes()), status=1).stderr


def test_test_files_are_left_out_of_training(save, tmp_path):
    (tmp_path / "all").mkdir()
    for town, ones in (("a", 5), ("b", 95), ("c", 50)):
        save(
            "x,y\n" + "".join(f"{i % 3}.5,{int(i * 37 % 100 < ones)}\n" for i in range(100)),
            f"all/town={town}/0.csv",
        )
    said = train(tmp_path / "job", tmp_path / "all", "--test", tmp_path / "all/town=c/../town=c").stderr
    assert "200 records" in said and "town=c/0.csv is held out" in said
    low, high = (
        float(kilter("predict", tmp_path / "job", tmp_path / f"all/town={t}").stdout.split()[0]) for t in "ab"
    )
    assert low < high


@pytest.mark.parametrize("labels", [("1:0.5", "0:20"), ("1:0.5", "-1:20"), ("3:0.5", "0.25:20")])
def test_libsvm_with_weights(save, labels):
    assert records(save(f"{labels[0]} 7:1\n{labels[1]} qid:1 8:2\n")) == [
        {"label": float(labels[0].split(":")[0]), "features": ["7:1"], "weight": 0.5},
        {"label": float(labels[1].split(":")[0]), "features": ["8:2"], "weight": 20},
    ]


def test_libsvm_without_labels_has_no_weights(save):
    assert [r["features"] for r in records(save("1:0.5 7:1\n3:1 8:2\n"))] == [
        ["1:0.5", "7:1"],
        ["3:1", "8:2"],
    ]


def test_libffm(save):
    assert records(save("1 3:7:0.5 0:2:1 3:9:2\n0 0:4:1\n")) == [
        {"field0": ["2:1"], "field3": ["7:0.5", "9:2"], "label": 1},
        {"field0": ["4:1"], "field3": [], "label": 0},
    ]
    assert "line 2: '1:2' is not libffm's" in refusal("stats", save("1 0:1:1 1:1:1\n0 1:2\n"))


def test_vowpal_wabbit(save):
    first, second = records(save("1 2.5 tag|user:2 age:3 new |item new\n-1 'id |item new |user age\n"))
    assert [(r["label"], r["weight"]) for r in (first, second)] == [(1, 2.5), (-1, None)]
    (age, six), (new, two) = (pair.split(":") for pair in first["|user"])
    assert (six, two, second["|user"]) == ("6", "2", [f"{age}:1"])
    assert first["|item"] == second["|item"] != [f"{new}:1"]
    assert list(records(save("1 | price:.23 sqft:.25\n0 | price:.18\n"))[0]) == ["label", "|"]
    assert "line 2: 'x:y' is not Vowpal" in refusal("stats", save("1 |a x\n0 |a x:y\n"))


@pytest.mark.parametrize(
    "text",
    ["1 | red | 2\n0 | dark blue | 3\n", "1|Le Mans|2\n0|New York|3\n", "1 12:30:15 2\n0 13:30:15 3\n"],
)
def test_tables_are_not_taken_for_sparse_formats(save, text):
    assert list(stats(save(text))["by_name"]) == ["0", "1", "2"]


def test_real_sparse_files(shared):
    ffm, vw = (stats(shared / "formats" / name) for name in ("criteo-train.libffm", "regression.vw"))
    words = (shared / "formats/criteo-train.libffm").read_text().split()
    assert (ffm["records"], ffm["entries"]) == (200, len(words) - 200)
    assert (vw["records"], list(vw["by_name"])) == (1000, ["label", "weight", "|T", "|f"])


@pytest.mark.parametrize("level", [1, 6, 9])
def test_tfrecord_as_one_zlib_stream(save, level):
    content = files.tfrecord([files.example({"x": [n], "label": [n % 2]}) for n in range(50)])
    assert records(save(zlib.compress(content, level))) == records(save(content))
    assert "cut short" in refusal("stats", save(zlib.compress(content, level)[:-9]))
