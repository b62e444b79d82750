"""`kilter eval` and `kilter explain`."""

import csv
import json

import numpy as np
import pytest
from models_support import kilter, names, predict, predict_numbers, refusal, train, write_table
from serving import MIXED_FLAGS, library, mixed_columns


def figures_of(*arguments):
    run = kilter(*arguments, "--json")
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def close(value):
    return pytest.approx(value, abs=1e-6)


def ranked_table(path, seed, classes):
    """It has few distinct rows, so that scores tie, and some weights of 0."""
    rng = np.random.default_rng(seed)
    x, item = rng.integers(0, 6, 3000), rng.integers(0, 20 + 5 * seed, 3000)
    amount = x / 2 + item % 3 + rng.random(3000) * 4
    y = np.digitize(amount, [5] if classes == 2 else [3, 5]) if classes else amount.round(2)
    columns = {"x": x, "item": names("i", item), "w": rng.integers(0, 4, 3000) / 2, "y": y}
    query = rng.integers(0, 400, 3000)
    write_table(path, **columns, **({"query": names("q", query)} if seed else {}))
    return columns["w"], y, item, query


@pytest.mark.parametrize(("classes", "weighted"), [(2, True), (2, False), (0, True), (3, True)])
def test_eval_agrees_with_scikit_learn(tmp_path, classes, weighted):
    metrics, job, data = library("sklearn.metrics"), tmp_path / "job", tmp_path / "test.csv"
    train_weight, train_y, _, _ = ranked_table(tmp_path / "train.csv", 0, classes)
    weight, y, item, query = ranked_table(data, 1, classes)
    if not weighted:
        weight = train_weight = np.ones(3000)
    flags = ["--model", "logistic", "--task", "classification"] if classes else ["--model", "linear"]
    train(job, tmp_path / "train.csv", *flags, "--epochs", 3, "--weight" if weighted else "--ignore", "w")
    got = figures_of("eval", job, data, *(["--group", "query"] if classes < 3 else []))
    assert got["records"] == 3000
    assert got["unseen"] == {"item": close(np.average(item >= 20, weights=weight))}
    assert f"{got['logloss' if classes else 'mse']:.6g}" in kilter("eval", job, data).stdout

    if classes == 3:
        chances = np.array([row[1:] for row in csv.reader(predict(job, data, "--csv")[1:])], float)
        assert got["logloss"] == close(
            metrics.log_loss(y, chances / chances.sum(1)[:, None], sample_weight=weight)
        )
        assert got["accuracy"] == close(metrics.accuracy_score(y, chances.argmax(1), sample_weight=weight))
        assert "--group" in refusal("eval", job, data, "--group", "query")
        return
    scores, constant = predict_numbers(job, data), np.full(3000, np.average(train_y, weights=train_weight))
    name, loss = ("logloss", metrics.log_loss) if classes else ("mse", metrics.mean_squared_error)
    assert got[name] == close(loss(y, scores, sample_weight=weight))
    assert got[f"constant_{name}"] == close(loss(y, constant, sample_weight=weight))

    groups = [rows for q in range(400) if (rows := np.flatnonzero((query == q) & (weight > 0))).size]
    gained = [rows for rows in groups if y[rows].any()]
    ndcgs = [metrics.ndcg_score([y[rows]], [scores[rows]]) if rows.size > 1 else 1 for rows in gained]
    assert (got["by_group"]["groups"], got["by_group"]["ndcg_groups"]) == (len(groups), len(gained))
    assert got["by_group"]["ndcg"] == close(
        np.average(ndcgs, weights=[weight[rows].mean() for rows in gained])
    )
    if not classes:
        return
    both = [rows for rows in gained if not y[rows].all()]
    aucs = [metrics.roc_auc_score(y[rows], scores[rows], sample_weight=weight[rows]) for rows in both]
    assert got["by_group"]["auc"] == close(np.average(aucs, weights=[weight[rows].sum() for rows in both]))
    assert got["auc"] == close(metrics.roc_auc_score(y, scores, sample_weight=weight))
    assert got["pr_auc"] == close(metrics.average_precision_score(y, scores, sample_weight=weight))
    exact = np.column_stack(metrics.roc_curve(y, scores, sample_weight=weight, drop_intermediate=False)[:2])
    assert len(got["roc"]) > 30 and all(np.abs(exact - point).max(1).min() < 1e-6 for point in got["roc"])

    order, bins = np.argsort(scores), got["calibration"]["bins"]
    below = (weight[order].cumsum() - weight[order] / 2) / weight.sum()
    places = np.digitize(below, np.cumsum([each["share"] for each in bins]))
    assert len(bins) == 10
    for place, each in enumerate(bins):
        rows = order[places == place]
        assert each["share"] == pytest.approx(0.1, abs=0.02)
        assert each["predicted"] == close(np.average(scores[rows], weights=weight[rows]))
        assert each["observed"] == close(np.average(y[rows], weights=weight[rows]))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    for name, seed in ("train.csv", 0), ("test.csv", 1):
        columns, _, labels = mixed_columns(3000, seed)
        write_table(folder / name, **columns, y=labels)
    train(folder / "job", folder / "train.csv", "--model", "deepfm", "--epochs", 6, *MIXED_FLAGS)
    return folder / "job", folder / "test.csv"


def test_eval_says_why_one_class_has_no_auc(tmp_path):
    train(
        tmp_path / "job",
        write_table(tmp_path / "a.csv", x=range(40), y=[0, 1] * 20),
        "--model",
        "logistic",
        "--epochs",
        1,
    )
    shown = kilter("eval", tmp_path / "job", write_table(tmp_path / "b.csv", x=[1, 2], y=[0, 0])).stdout
    assert "undefined, as the records are all of one class" in shown


def test_explain_ranks_planted_signals_above_planted_noise(planted):
    found = figures_of("explain", *planted)
    importance, signals = found["importance"], ["x", "town", "tags", "note"]
    noise = [value for name, value in importance.items() if name not in signals]
    assert len(noise) == 5 and min(importance[name] for name in signals) > 3 * max(noise)
    strongest = {name: values[0] for name, values in found["values"].items()}
    assert [strongest[name]["value"] for name in signals[1:]] == ["Ulm", "a", "awful"]
    assert [strongest[name]["effect"] > 0 for name in signals[1:]] == [True, True, False]
    assert found["logloss"] == close(figures_of("eval", *planted)["logloss"])
    shown = kilter("explain", *planted).stdout + kilter("eval", *planted).stdout
    assert "awful" in shown and "\n\ncalibration" in shown and "?" not in shown
    assert figures_of("explain", *planted, "--records", 500)["records"] == 500


@pytest.mark.parametrize("command", ["eval", "explain"])
def test_data_with_no_label_or_no_records_is_refused(tmp_path, planted, command):
    job, data = planted
    assert "'y'" in refusal(command, job, write_table(tmp_path / "a.csv", **mixed_columns(5, 0)[0]), status=1)
    (tmp_path / "b.csv").write_text(data.read_text().splitlines()[0] + "\n")
    assert "records" in refusal(command, job, tmp_path / "b.csv", status=1)
