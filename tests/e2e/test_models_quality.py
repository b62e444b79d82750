"""The built-in models reach the reference figures on public data, with default settings."""

import csv
import gzip
from pathlib import Path

import numpy as np
import pytest
from jobs import CONCRETE
from models_support import predict, public_data, train, write_split

FASHION = Path("/usr/share/datasets/fashion-mnist")


def least_squares_mse(table):
    inputs = np.c_[table[:, :-1], np.ones(len(table))]
    weights = np.linalg.lstsq(inputs, table[:, -1], rcond=None)[0]
    return np.mean((inputs @ weights - table[:, -1]) ** 2)


def read_rows(path):
    with gzip.open(path, "rt", newline="") as file:
        header, *rows = csv.reader(file)
    return header, rows


def test_linear_reaches_least_squares_on_housing(tmp_path):
    data = tmp_path / "housing.data"
    data.write_text("".join(public_data("housing/housing.data").read_text().splitlines(True)[:404]))
    best = least_squares_mse(np.loadtxt(data))
    assert best == pytest.approx(22.778, abs=1e-3)
    assert 0.9999 * best <= train(tmp_path / "job", data, "--model", "linear")["train"]["mse"] <= 1.01 * best


def test_linear_reaches_least_squares_on_concrete(tmp_path):
    data = CONCRETE
    best = least_squares_mse(np.loadtxt(data, delimiter=",", skiprows=1))
    assert 0.9999 * best <= train(tmp_path / "job", data, "--model", "linear")["train"]["mse"] <= 1.01 * best


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_mlp_on_fashion_mnist(tmp_path):
    images, labels = FASHION / "t10k-images-idx3-ubyte.gz", FASHION / "t10k-labels-idx1-ubyte.gz"
    data = [FASHION / "train-images-idx3-ubyte.gz", "--label", FASHION / "train-labels-idx1-ubyte.gz"]
    flags = "--model mlp --hidden 256,128 --batch-size 128 --optimizer adam --lr 0.001 --epochs 5"
    result = train(tmp_path, *data, "--test", images, "--test-label", labels, *flags.split())
    assert result["samples"] == 5 * 60000
    assert result["test"]["accuracy"] >= 0.865
    truth = np.frombuffer(gzip.decompress(labels.read_bytes()), np.uint8, offset=8)
    assert np.mean(np.array(predict(tmp_path, images), int) == truth) == result["test"]["accuracy"]


def adult(_folder):
    return [public_data("adult/adult-train.csv"), "--test", public_data("adult/adult-test.csv")]


def a9a(_folder):
    return [public_data("adult/a9a"), "--test", public_data("adult/a9a.t")]


def diabetes(folder):
    header, rows = read_rows(public_data("categorical/diabetes130.csv.gz"))
    files = write_split(folder, header, ([*row[:-1], int(row[-1] != "NO")] for row in rows))
    return [*files, "--ignore", ",".join(header[:2]), "--categorical", ",".join(header[2:-1])]


def insteval(folder, label):
    header, rows = read_rows(public_data("categorical/insteval.csv.gz"))
    files = write_split(folder, header, ([*row[:-1], label(int(row[-1]))] for row in rows))
    return [*files, "--categorical", ",".join(header[:-1])]


def liked_lectures(folder):
    return insteval(folder, lambda rating: int(rating >= 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "least"), [(adult, 0.900), (a9a, 0.897), (diabetes, 0.695), (liked_lectures, 0.70)]
)
def test_classifiers_reach_the_reference_auc(tmp_path, data, least):
    arguments = data(tmp_path)
    logistic = train(tmp_path / "logistic", *arguments, "--model", "logistic")["test"]["auc"]
    assert logistic >= least
    for model in ("fm", "deepfm"):
        assert train(tmp_path / model, *arguments, "--model", model)["test"]["auc"] >= logistic - 0.005, model


@pytest.mark.slow
def test_linear_predicts_ratings_of_lectures(tmp_path):
    assert train(tmp_path / "job", *insteval(tmp_path, int), "--model", "linear")["test"]["mse"] <= 1.46


def test_adult_as_published(tmp_path):
    """No header, `?` for missing, and a test file with a title line and a full stop after each label."""
    data = [public_data("adult/adult.data.gz"), "--test", public_data("adult/adult.test.gz")]
    result = train(tmp_path, *data, "--model", "logistic", "--epochs", 2)
    assert result["samples"] == 2 * 32561
    assert result["test"]["auc"] >= 0.900
    assert len(predict(tmp_path, data[-1])) == 16281


@pytest.mark.slow
def test_async_mode_is_as_good_as_exact_mode_on_adult(tmp_path):
    arguments = [*adult(tmp_path), "--model", "logistic", "--workers", 4, "--servers", 2, "--slots", 4]
    arguments += ["--epochs", 8]
    exact = train(tmp_path / "exact", *arguments)
    racing = train(tmp_path / "async", *arguments, "--mode", "async", "--staleness", 6)
    assert 0 < racing["max_staleness"] <= 6
    assert sum(worker["slots"] > 0 for worker in racing["workers"]) == 4
    assert racing["samples"] == exact["samples"]
    print("AUC:", exact["test"]["auc"], racing["test"]["auc"])
    assert racing["test"]["auc"] == pytest.approx(exact["test"]["auc"], abs=0.003)
