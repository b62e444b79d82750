"""Default settings learn generated data of many shapes, where the best possible result is known."""

import numpy as np
import pytest
from models_support import auc, draw_labels, names, predict_numbers, split_table, train, write_table


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("model", ["linear", "mlp", "fm", "deepfm"])
def test_odd_scales_and_constant_columns(tmp_path, rng, model):
    a, b, c = rng.normal(size=(3, 2000))
    y = 1e9 + 1e3 * (a - 2 * b + c + 0.1 * rng.normal(size=2000))
    data = split_table(tmp_path, tiny=1e-12 * a, huge=1e15 * b, far=1e4 + c, same=[7] * 2000, y=y)
    result = train(tmp_path / "job", *data, "--model", model, "--epochs", 60)
    assert result["test"]["mse"] <= 1.3 * 100**2


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["heavy tails", "correlated", "powers", "sorted"])
def test_linear_reaches_the_noise(tmp_path, rng, shape):
    x = rng.normal(size=(3000, 6))
    x = {
        "heavy tails": np.exp(2.5 * x),
        "correlated": x[:, :1] + 0.05 * x[:, ::-1],
        "powers": rng.random((3000, 2)).repeat(3, 1) ** [1, 2, 3, 1, 2, 3],
        "sorted": x,
    }[shape]
    noise = 0.1 * rng.normal(size=3000)
    y = x @ rng.normal(size=6) + noise
    order = np.argsort(y) if shape == "sorted" else np.arange(3000)
    data = write_table(tmp_path / "data.csv", **dict(zip("abcdef", x[order].T, strict=True)), y=y[order])
    assert train(tmp_path / "job", data, "--model", "linear")["train"]["mse"] <= 1.01 * np.mean(noise**2)


def test_ten_rows(tmp_path):
    data = write_table(tmp_path / "line.csv", x=range(10), y=[2 * x + 1 for x in range(10)])
    assert train(tmp_path / "job", data, "--model", "linear")["train"]["mse"] < 1e-6
    assert predict_numbers(tmp_path / "job", write_table(tmp_path / "far.csv", x=[100])) == pytest.approx(
        [201], abs=0.01
    )


def test_a_label_that_never_varies(tmp_path):
    data = write_table(tmp_path / "flat.csv", x=range(20), y=[5] * 20)
    assert train(tmp_path / "job", data, "--model", "linear")["train"]["mse"] < 1e-6


def test_a_missing_number_can_be_the_signal(tmp_path, rng):
    missing = rng.random(2000) < 0.3
    x = ["" if gone else value for gone, value in zip(missing, rng.normal(size=2000), strict=True)]
    data = split_table(tmp_path, x=x, y=missing.astype(int))
    assert train(tmp_path / "job", *data, "--model", "logistic", "--epochs", 30)["test"]["accuracy"] == 1


@pytest.mark.parametrize("model", ["logistic", "mlp", "deepfm"])
def test_a_small_noisy_table_of_rare_categories_is_not_learnt_by_heart(tmp_path, rng, model):
    x = rng.normal(size=5000)
    codes = {f"code{n}": names("c", rng.integers(0, 600, 5000)) for n in range(3)}
    data = split_table(tmp_path, x=x, **codes, y=draw_labels(rng, x))
    assert train(tmp_path / "job", *data, "--model", model)["test"]["logloss"] < 0.63  # a constant has 0.693


@pytest.mark.slow
def test_rare_labels_are_ranked_and_calibrated(tmp_path, rng):
    x, site = rng.normal(size=60000), rng.integers(0, 30, 60000)
    log_odds = -6.5 + x + rng.normal(size=30)[site]
    y = draw_labels(rng, log_odds)
    data = split_table(tmp_path, x=x, site=names("s", site), y=y)
    assert (
        train(tmp_path / "job", *data, "--model", "logistic")["test"]["auc"]
        >= auc(log_odds[4::5], y[4::5]) - 0.03
    )
    assert predict_numbers(tmp_path / "job", data[0]).mean() == pytest.approx(
        np.delete(y, np.s_[4::5]).mean(), rel=0.1
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["logistic", "deepfm"])
def test_many_classes_in_sorted_rows(tmp_path, rng, model):
    """A category gives the tens of the class, and a point on a circle its units."""
    classes = np.sort(rng.integers(0, 60, 6000))
    angle = classes % 10 * np.pi / 5 + 0.05 * rng.normal(size=6000)
    data = split_table(
        tmp_path, x=np.cos(angle), y=np.sin(angle), tens=names("t", classes // 10), label=names("c", classes)
    )
    assert train(tmp_path / "job", *data, "--model", model)["test"]["accuracy"] >= 0.98


@pytest.mark.slow
def test_pairs_of_features(tmp_path, rng):
    records, values, rank = 50000, 200, 4
    user, item, idle = rng.integers(0, values, (3, records))
    tastes, traits = rng.normal(size=(2, values, rank))
    affinity = ((tastes - tastes.mean(0))[user] * (traits - traits.mean(0))[item]).sum(1)
    y = draw_labels(rng, 3 * affinity / affinity.std())
    data = split_table(tmp_path, user=names("u", user), item=names("i", item), idle=names("n", idle), y=y)
    logistic = train(tmp_path / "logistic", *data, "--model", "logistic")["test"]["auc"]
    for model in ("fm", "deepfm"):
        assert train(tmp_path / model, *data, "--model", model)["test"]["auc"] >= max(logistic + 0.15, 0.8), (
            model
        )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "deepfm"])
def test_layers_learn_what_pairs_cannot(tmp_path, rng, model):
    a, b, c = rng.integers(0, 6, (3, 10000))
    data = split_table(tmp_path, a=names("a", a), b=names("b", b), c=names("c", c), y=(a + b + c) % 2)
    assert train(tmp_path / "job", *data, "--model", model)["test"]["accuracy"] >= 0.99


@pytest.mark.parametrize("model", ["linear", "deepfm"])
def test_libsvm_values_of_mixed_sizes(tmp_path, rng, model):
    indices, sizes = [0, 7, 2**32 + 1, 2**64 - 1], [1e-3, 1, 1e4, 1e10]
    x = rng.normal(size=(2000, 4)) * (rng.random((2000, 4)) < 0.7)
    data = tmp_path / "data.libsvm"
    with data.open("w") as file:
        for row in x:
            pairs = (f"{index}:{value}" for index, value in zip(indices, row * sizes, strict=True) if value)
            print(row @ [1, -2, 3, 4], *pairs, file=file)
    assert train(tmp_path / "job", data, "--model", model, "--epochs", 30)["train"]["mse"] < 0.01
    assert predict_numbers(tmp_path / "job", data) == pytest.approx(x @ [1, -2, 3, 4], abs=1)


@pytest.mark.slow
def test_a_column_of_a_million_values(tmp_path, rng):
    """Half the records have a visitor of their own; the others one of 100, who decide the label."""
    records = 2_000_000
    visitor = np.where(np.arange(records) % 2, 100 + np.arange(records), rng.integers(0, 100, records))
    data = tmp_path / "visits.csv"
    data.write_text("visitor,y\n" + "".join(f"v{v},{int(v < 50)}\n" for v in visitor.tolist()))
    assert train(tmp_path / "job", data, "--model", "logistic", "--epochs", 1)["train"]["auc"] > 0.9999
    assert (tmp_path / "job/model.safetensors").stat().st_size >= (8 + 4) * records // 2
