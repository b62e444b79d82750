"""`kilter predict`: from the model file alone, a line for each record."""

import csv
import io
import json
import select
import shutil
import subprocess
import zlib

import numpy as np
import pytest
from jobs import KILTER, PATIENCE_S
from models_support import (
    auc,
    draw_labels,
    kilter,
    names,
    predict,
    predict_numbers,
    refusal,
    split_table,
    train,
    write_table,
)
from serving import library


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Only the model file is left of a job in which price = 10 * size + 5 for red, or - 5 for blue."""
    folder = tmp_path_factory.mktemp("shop")
    size, red = np.arange(400) % 7, np.arange(400) % 2
    data = write_table(
        folder / "data.csv", size=size, colour=np.array(["blue", "red"])[red], price=10 * size + 10 * red - 5
    )
    train(folder / "job", data, "--model", "linear", "--epochs", 200)
    model = (folder / "job/model.safetensors").rename(folder / "shop.safetensors")
    shutil.rmtree(folder / "job")
    data.unlink()
    return model


@pytest.mark.parametrize(
    "text",
    [
        "size,colour,price\n1,red,0\n4,blue,0\n",
        "size,colour\n1,red\n4,blue\n",
        "size,colour,price\n1,red,\n4,blue,unknown\n",
        "COLOUR;Size\r\nred;1\r\nblue;4\r\n",
    ],
)
def test_the_label_and_the_form_of_the_file_do_not_matter(tmp_path, shop, text):
    (tmp_path / "new.csv").write_text(text)
    assert predict_numbers(shop, tmp_path / "new.csv") == pytest.approx([15, 35], abs=0.1)


def test_unseen_categories_and_missing_numbers_count_as_average(tmp_path, shop):
    data = write_table(tmp_path / "new.csv", size=[2, ""], colour=["green", "red"])
    unseen, missing = predict_numbers(shop, data)
    assert 17 < unseen < 23
    assert missing == pytest.approx(35, abs=0.2)


def test_files_are_read_in_the_order_given(tmp_path, shop):
    sizes = np.arange(3000)
    b = write_table(tmp_path / "b.csv", size=sizes[:1000], colour=["red"] * 1000)
    a = write_table(tmp_path / "a.csv", size=sizes[1000:], colour=["red"] * 2000)
    assert predict_numbers(shop, b, a) == pytest.approx(10 * sizes + 5, rel=1e-3, abs=0.1)


def test_a_skipped_record_keeps_its_line(tmp_path, shop):
    data = write_table(tmp_path / "new.csv", size=["big", 1, "big", 2, "big"], colour=["red"] * 5)
    assert "new.csv" in refusal("predict", shop, data, status=1)
    lines = predict(shop, data, "--skip-bad", 3)
    assert [round(float(line)) if line else None for line in lines] == [None, 15, None, 25, None]
    assert predict(shop, data, "--skip-bad", 3, "--keep", "size")[1::2] == [","] * 3


@pytest.mark.parametrize("form", ["csv", "gzip", "utf-16", "jsonl"])
def test_each_record_of_an_open_pipe_is_answered_when_it_pauses(shop, form):
    flags = ["--skip-bad", "9", *(["--encoding", "UTF-16LE"] if form == "utf-16" else [])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    gzip = zlib.compressobj(wbits=31)
    with subprocess.Popen([KILTER, "predict", shop, "-", *flags], **pipes) as process:

        def send(text):
            data = text.encode("utf-16le" if form == "utf-16" else "utf-8")
            process.stdin.write(
                gzip.compress(data) + gzip.flush(zlib.Z_SYNC_FLUSH) if form == "gzip" else data
            )

        def receive():
            assert select.select([process.stdout], [], [], PATIENCE_S)[0]
            return round(float(line)) if (line := process.stdout.readline().strip()) else None

        try:
            row = '{{"size": "{}", "colour": "red"}}\n' if form == "jsonl" else '{},"red"\n'
            send(("" if form == "jsonl" else "size,colour\n") + row.format(1))
            assert receive() == 15
            send(row.format(2) + row.format("big") + row.format(3)[:-3])
            assert receive() == 25
            send(row.format(3)[-3:] + row.format(4) * 2000)
            assert [receive() for _ in range(2002)] == [None, 35] + [45] * 2000
        finally:
            process.kill()


def test_kept_columns_come_first_as_written(tmp_path, shop):
    ids = [
        "007",
        "1.50",
        'a,"b"',
        "two\nlines",
        "",
        "-5",
        "-Xk_9",
        "@ann",
        "=1+1",
        "+cmd|x!A0",
        "@SUM(1)",
    ] * 300
    data = write_table(tmp_path / "new.csv", size=["2.0"] * len(ids), colour=["red"] * len(ids), id=ids)
    run = kilter("predict", shop, data, "--keep", "ID,size")
    header, *rows = csv.reader(io.StringIO(run.stdout))
    assert header == ["ID", "size", "prediction"]
    assert [row[0] for row in rows] == ["'" + cell if i % 11 > 7 else cell for i, cell in enumerate(ids)]
    assert {tuple(row[1:]) for row in rows} == {("2.0", predict(shop, data)[0])}
    assert "before 900 cells" in run.stderr
    verbatim = kilter("predict", shop, data, "--keep", "id", "--verbatim").stdout
    assert [row["id"] for row in csv.DictReader(io.StringIO(verbatim))] == ids
    assert "no column 'user'" in refusal("predict", shop, data, "--keep", "user", status=1)
    assert "twice" in refusal("predict", shop, data, "--keep", "id,id")


def test_columns_are_kept_from_formats_that_pass_over_unused_ones(tmp_path, shop):
    records = [{"size": size, "colour": "red", "id": 2**60 + size, "tags": ["a", "b"]} for size in (1, 2)]
    (tmp_path / "new.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    library("pyarrow.parquet").write_table(
        library("pyarrow").Table.from_pylist(records), tmp_path / "new.parquet"
    )
    for name in "new.jsonl", "new.parquet":
        lines = predict(shop, tmp_path / name, "--keep", "id,tags")
        assert [line.split(",")[:2] for line in lines[1:]] == [[str(2**60 + size), "a|b"] for size in (1, 2)]
        assert "column 'user'" in kilter("predict", shop, tmp_path / name, "--keep", "user").stderr


@pytest.mark.parametrize("model", ["logistic", "mlp", "fm", "deepfm"])
def test_probabilities_give_the_jobs_own_figures(tmp_path, model):
    rng = np.random.default_rng(0)
    x, user = rng.normal(size=2000), rng.zipf(1.5, 2000)
    y = draw_labels(rng, x + user % 2)
    data = split_table(tmp_path, x=x, user=names("u", user), y=y)
    figures = train(tmp_path / "job", *data, "--model", model, "--epochs", 10)["test"]
    rate = np.delete(y, np.s_[4::5]).mean()
    chance, y = predict_numbers(tmp_path / "job", data[-1]), y[4::5]
    constant = -np.mean(np.log(np.where(y, rate, 1 - rate)))
    logloss = -np.mean(np.log(np.where(y, chance, 1 - chance)))
    assert figures.pop("constant_logloss") == pytest.approx(constant)
    assert figures == pytest.approx(
        {"accuracy": np.mean((chance > 0.5) == y), "auc": auc(chance, y), "logloss": logloss}
    )
    assert figures["auc"] > 0.7


@pytest.mark.parametrize(("smaller", "larger"), [("9", "10"), ("-1", "+1"), ("Zed", "abe"), ("no", "Yes")])
def test_two_classes_give_the_probability_of_the_larger(tmp_path, smaller, larger):
    data = write_table(tmp_path / "data.csv", x=[1, 0] * 20, y=[larger, smaller] * 20)
    train(tmp_path / "job", data, "--model", "logistic", "--epochs", 200)
    assert predict_numbers(tmp_path / "job", data) == pytest.approx([1, 0] * 20, abs=0.1)


@pytest.mark.parametrize("classes", [["007", "1.50", "1e3"], ["Åsa, sr.", 'the "best"', "日本", "1"]])
def test_classes_are_printed_as_spelt(tmp_path, classes):
    data = write_table(tmp_path / "data.csv", key=names("k", range(len(classes))) * 10, y=classes * 10)
    train(tmp_path / "job", data, "--model", "logistic", "--task", "classification", "--epochs", 20)
    assert predict(tmp_path / "job", data) == classes * 10


def test_a_label_far_from_zero_keeps_its_digits(tmp_path):
    y = 1.7e12 + np.arange(50)
    data = write_table(tmp_path / "data.csv", x=range(50), y=y)
    train(tmp_path / "job", data, "--model", "linear", "--epochs", 300)
    assert predict_numbers(tmp_path / "job", data) == pytest.approx(y, abs=0.1)


def test_what_cannot_be_predicted_gets_one_line(tmp_path, shop):
    data = write_table(tmp_path / "new.csv", colour=["red"], weight=[3])
    assert "size" in refusal("predict", shop, data, status=1)
    assert "absent.csv" in refusal("predict", shop, tmp_path / "absent.csv", status=1)
    assert "model.safetensors" in refusal("predict", tmp_path, data, status=1)
    assert "DATA" in refusal("predict", shop)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"kilter.model", b"theirs.model", "not a model from"),
        (b'\\"version\\":2', b'\\"version\\":9', "newer"),
        (b'\\"dim\\":0', b'\\"dim\\":5', "does not fit"),
        (b"linear.weight", b"linear.height", "linear.weight"),
    ],
)
def test_a_foreign_or_damaged_model_is_refused(tmp_path, shop, old, new, words):
    model = tmp_path / "model.safetensors"
    model.write_bytes(shop.read_bytes().replace(old, new))
    data = write_table(tmp_path / "new.csv", size=[1], colour=["red"])
    assert words in refusal("predict", model, data, status=1)


def test_a_first_row_of_known_categories_is_no_header(tmp_path):
    data = write_table(
        tmp_path / "a.csv", tint=["red", "blue"] * 40, id=names("u", range(80)), ok=[1, 0] * 40
    )
    train(tmp_path / "job", data, "--model", "logistic", "--epochs", 5)
    rest = "".join(f"blue,u{i}\n" for i in range(1, 30))
    assert len(predict(tmp_path / "job", "-", input="red,u0\n" + rest)) == 30
    assert "--header no" in kilter("predict", tmp_path / "job", "-", input="green,u0\n" + rest).stderr


def test_a_header_that_cannot_be_used_is_pointed_out(tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"{i},{i % 3},{i}\n" for i in range(40)))
    train(tmp_path / "job", tmp_path / "a.csv", "--model", "linear", "--epochs", 5)
    assert "matched by position" in kilter("predict", tmp_path / "job", "-", input="b,a\n1,2\n").stderr
    assert kilter("predict", tmp_path / "job", "-", input="1,2\n").stderr == ""
