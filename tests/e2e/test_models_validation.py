"""What a built-in model is judged by, how long it then trains, and whether its probabilities are right."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from jobs import status, tensor
from models_support import (
    draw_labels,
    kilter,
    names,
    predict_numbers,
    refusal,
    split_table,
    train,
    write_table,
)

LOGISTIC = ["--model", "logistic"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def write_noisy(folder, rng, records, values):
    """A weak number, and categories that mean nothing, which a model soon learns by heart."""
    x = rng.normal(size=records)
    codes = {f"code{n}": names("c", rng.integers(0, values, records)) for n in range(3)}
    return split_table(folder, x=x, **codes, y=draw_labels(rng, 0.2 * x - 0.8))


@pytest.mark.parametrize(("model", "records"), [("mlp", 2000), ("deepfm", 250), ("logistic", 250)])
def test_small_data_trains_on_every_record_and_not_for_too_long(tmp_path, rng, model, records):
    data = write_noisy(tmp_path, rng, records, records // 10)
    result = train(tmp_path / "job", *data, "--model", model)
    assert result["test"]["logloss"] <= 1.02 * result["test"]["constant_logloss"]
    assert result["samples"] == result["epochs"] * records * 4 // 5
    assert (result["stopped_early"], result["best_step"]) == (True, result["steps"])
    assert result["valid"]["logloss"] <= 1.02 * result["valid"]["constant_logloss"]


@pytest.mark.parametrize("model", ["logistic", "fm"])
def test_a_few_wide_libsvm_records_do_no_worse_than_a_constant(tmp_path, rng, model):
    """Most of a record's entries are common ones, which all push its output the same way."""
    for name, records in ("train", 200), ("test", 2000):
        keys = np.arange(40) * 1000 + rng.zipf(2, (records, 40)) % 1000
        lines = (f"{int(rng.random() < 0.25)} " + " ".join(f"{key}:1" for key in row) for row in keys)
        (tmp_path / f"{name}.libsvm").write_text("\n".join(lines) + "\n")
    data = [tmp_path / "train.libsvm", "--test", tmp_path / "test.libsvm"]
    figures = train(tmp_path / "job", *data, "--model", model)["test"]
    assert figures["logloss"] <= 1.02 * figures["constant_logloss"]


@pytest.mark.parametrize(("distance", "most"), [(0, 1.02), (5, 0.95)])
def test_three_positives_are_trusted_only_beyond_luck(tmp_path, rng, distance, most):
    """In training, two are alike by chance. At a distance from the rest, all are alike for a reason."""
    tables = []
    for name, records in ("a.csv", 1200), ("b.csv", 12000):
        y = (np.arange(records) % 400 == 0).astype(int)
        x = rng.normal(size=(records, 2))
        if not tables and not distance:
            x[[0, 400, 800]] = [1.3, 1.2], [1.2, 1.3], [0, 0]
        tables.append(write_table(tmp_path / name, a=x[:, 0] + distance * y, b=x[:, 1], y=y))
    result = train(tmp_path / "job", tables[0], "--test", tables[1], "--model", "mlp")
    assert result["test"]["logloss"] <= most * result["test"]["constant_logloss"]
    assert (result["epochs"] > 1) == (distance > 0)


def test_rates_are_lowered_where_one_epoch_already_learns_noise(tmp_path, rng):
    texts = [" ".join(names("w", words)) for words in rng.integers(0, 99, (3300, 9))]
    y = np.arange(3300) % 2
    data = [write_table(tmp_path / "a.csv", text=texts[:300], y=y[:300]), *LOGISTIC]
    data += ["--test", write_table(tmp_path / "b.csv", text=texts[300:], y=y[300:])]
    chosen = train(tmp_path / "chosen", *data)["test"]
    given = train(tmp_path / "given", *data, "--table-lr", 0.3)["test"]
    assert chosen["logloss"] < 1.01 * chosen["constant_logloss"] < given["logloss"]


def test_the_figures_are_kept_and_the_choice_of_epochs_is_repeatable(tmp_path, rng):
    job, arguments = tmp_path / "job", [*write_noisy(tmp_path, rng, 500, 10), *LOGISTIC]
    result = train(job, *arguments)
    for kept in json.loads((job / "result.json").read_text()), status(job):
        assert all(kept[name] == pytest.approx(result[name]) for name in ("train", "valid", "test"))
    assert f"test: accuracy {result['test']['accuracy']:.6g}" in kilter("status", job).stdout
    (choice,) = (job / "validation").iterdir()
    choice.write_text("{}")
    assert f"{choice.name} is damaged" in refusal("train", *arguments, "--out", job, status=1)
    choice.unlink()
    assert train(job, *arguments)["valid"] == result["valid"]


def test_a_share_is_held_out_by_the_seed_and_the_best_model_is_kept(tmp_path, rng):
    data = [*write_noisy(tmp_path, rng, 1250, 300), *LOGISTIC, "--valid", "20%"]
    flags = ["--table-lr", 1, "--slots", 4, "--eval-every", 7, "--patience", 2]
    alone = train(tmp_path / "alone", *data, *flags)
    assert (alone["stopped_early"], alone["steps"]) == (True, alone["best_step"] + 2 * 7)
    assert alone["samples"] == alone["steps"] // 7 * 800
    shared = train(tmp_path / "shared", *data, *flags, "--workers", 2)
    assert (shared["model_sha256"], shared["valid"]) == (alone["model_sha256"], alone["valid"])
    short = train(tmp_path / "short", *data, *flags, "--seed", 1, "--max-steps", 3)
    assert short["steps"] == 3
    assert short["valid"]["constant_logloss"] != alone["valid"]["constant_logloss"]
    assert "--valid is" in refusal("train", *data[:-1], "30%", *flags, "--out", tmp_path / "alone")


def test_validation_files_are_judged_by_and_not_trained_on(tmp_path, rng):
    (folder := tmp_path / "data").mkdir()
    *_, other = write_noisy(folder, rng, 1000, 10)
    result = train(tmp_path / "job", folder, *LOGISTIC, "--valid", other, "--test", other, "--epochs", 2)
    assert result["samples"] == 2 * 800
    assert result["valid"] == result["test"]
    plain = train(tmp_path / "plain", folder, *LOGISTIC, "--max-steps", 8)
    assert plain["samples"] == 1000
    assert "valid" not in plain


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--valid 0%", "such as 10%"),
        ("--valid 100%", "such as 10%"),
        ("--valid 99.9%", "none to train on"),
        ("--valid none --valid 10%", "another --valid"),
        ("--valid none --patience 2", "--patience"),
        ("--epochs 2 --eval-every 2", "--eval-every"),
        ("--valid-label labels", "--valid-label"),
    ],
)
def test_validation_that_cannot_be_done_is_refused(tmp_path, flags, named):
    data = write_table(tmp_path / "data.csv", x=range(40), y=[0, 1] * 20)
    assert named in refusal("train", data, *LOGISTIC, *flags.split(), "--out", tmp_path / "job")


@pytest.mark.slow
def test_a_few_records_fewer_make_no_cliff(tmp_path, rng):
    """There are about four records for each user, a little above in one job and below in the other."""
    user = rng.integers(0, 1500, 9000)
    columns = {"user": names("u", user), "y": draw_labels(rng, 2.5 * rng.normal(size=1500)[user])}
    test = write_table(tmp_path / "test.csv", **{name: cells[6000:] for name, cells in columns.items()})
    aucs = []
    for records in 6000, 5800:
        data = write_table(
            tmp_path / "train.csv", **{name: cells[:records] for name, cells in columns.items()}
        )
        aucs.append(train(tmp_path / str(records), data, "--test", test, *LOGISTIC)["test"]["auc"])
    assert min(aucs) >= max(0.8, max(aucs) - 0.01)


def test_weights_undo_the_sampling_of_a_class(tmp_path, rng):
    x = rng.normal(size=40000)
    y = draw_labels(rng, x - 5)
    kept = (y == 1) | (rng.random(40000) < 1 / 20)
    data = write_table(tmp_path / "train.csv", x=x[kept], w=np.where(y, 1, 20)[kept], y=y[kept])
    result = train(tmp_path / "job", data, *LOGISTIC, "--weight", "w")
    chances = predict_numbers(tmp_path / "job", write_table(tmp_path / "all.csv", x=x))
    assert chances.mean() == pytest.approx(y.mean(), rel=0.1)
    assert result["train"]["accuracy"] > 0.98


def test_an_epoch_does_not_count_a_record_again(tmp_path):
    users = names("u", [*range(200), *[0] * 4])
    data = write_table(tmp_path / "once.csv", user=users, y=[0, 1] * 102)
    train(tmp_path / "job", data, *LOGISTIC, "--admit-count", 5, "--epochs", 8)
    assert len(tensor(tmp_path / "job", "features.keys")) == 1


@pytest.mark.slow
def test_files_sorted_by_label_give_calibrated_probabilities(tmp_path, rng):
    """The records take 100 MiB once parsed, which is more than is shuffled at once."""
    records, width = 400_000, 32
    site = rng.integers(0, 10, records)
    y = draw_labels(rng, -4.8 + 0.5 * rng.normal(size=10)[site])
    header = ",".join(names("c", range(width))) + ",y\n"
    (folder := tmp_path / "data").mkdir()
    for label in 0, 1:
        lines = [f"s{s}{',a' * (width - 1)},{label}\n" for s in range(10)]
        (folder / f"{label}.csv").write_text(header + "".join(lines[s] for s in site[y == label].tolist()))
    train(tmp_path / "job", folder, *LOGISTIC, "--epochs", 1)
    (tmp_path / "sites.csv").write_text(header + "".join(lines))
    chances = predict_numbers(tmp_path / "job", tmp_path / "sites.csv")
    assert chances[site].mean() == pytest.approx(y.mean(), rel=0.05)


@pytest.mark.parametrize("valid", [[], ["--valid", "20%"]])
def test_a_job_keeps_the_settings_that_no_flag_gives(tmp_path, rng, valid):
    """The flags that the second command leaves out stand for the defaults of an earlier version."""
    job, arguments = tmp_path / "job", [*write_noisy(tmp_path, rng, 300, 10), "--model", "deepfm", *valid]
    earlier = "--batch-size 50 --hidden 3 --dim 2 --lr 0.02 --table-lr 0.2 --embedding-l2 0.5 --beta1 0.8"
    first = train(job, *arguments, *earlier.split(), *(["--patience", 1, "--eval-every", 9] if valid else []))
    assert train(job, *arguments)["model_sha256"] == first["model_sha256"]
    assert "--dim is" in refusal("train", *arguments, "--dim", 3, "--out", job)


def test_a_stopped_job_of_format_1_keeps_the_defaults_that_it_began_with(tmp_path):
    """Without --epochs a new job would be validated."""
    released = Path(__file__).resolve().parents[1] / "released/1"
    job = shutil.copytree(released / "stopped", tmp_path / "job")
    arguments = [released / "clicks.csv", "--model", "deepfm", "--dim", 2, "--hidden", 4, "--batch-size", 20]
    assert "--lr is" in refusal("train", *arguments, "--lr", 0.5, "--out", job)
    assert train(job, *arguments)["samples"] == 300 * 200
    assert (job / "spec.json").read_bytes() == (released / "stopped/spec.json").read_bytes()
