"""Ordinary tables with no flag about their columns. Models are held against the odds that drew the labels."""

import datetime as dt
import json

import numpy as np
import pytest
from models_support import (
    auc,
    draw_labels,
    kilter,
    predict_numbers,
    refusal,
    split_table,
    train,
    write_table,
)

ROWS = 2500
LOGISTIC = ["--model", "logistic", "--epochs", 15]
NEW_YEAR = dt.datetime(2026, 1, 1, tzinfo=dt.timezone.utc)


@pytest.fixture
def rng():
    return np.random.default_rng(17)


def ids(rng):
    user, area, app = rng.integers(0, 30, (3, ROWS))
    users, areas, effects = (
        rng.integers(10**18, 2**63, 30),
        rng.integers(0, 99999, 30),
        rng.normal(size=(3, 30)),
    )
    columns = {
        "row_id": range(ROWS),
        "user": users[user],
        "zip": [f"{a:05}" for a in areas[area]],
        "app": app,
    }
    return columns, effects[0, user] + effects[1, area] + effects[2, app]


def sentinel(rng):
    x = rng.normal(size=ROWS)
    return {"x": [2147483647, *x[1:].round(3)]}, 2 * x


def heavy_tail(rng):
    x = rng.normal(size=ROWS)
    return {"amount": np.exp(4 + 3 * x).round(2)}, 2 * x


def curve(rng):
    x = rng.normal(size=ROWS)
    return {"x": x.round(3)}, 3 * np.cos(2 * x)


def money_and_errors(rng):
    x, z = rng.normal(size=(2, ROWS))
    gaps = rng.choice(["", "#DIV/0!", "inf", "-inf"], ROWS, p=[0.9, 0.05, 0.03, 0.02])
    ratios = [gap or f"{value:.3f}" for gap, value in zip(gaps, z, strict=True)]
    return {"price": [f"${1000 + 90 * v:,.2f}" for v in x], "ratio": ratios}, 2 * x + 2 * z * (gaps == "")


def hours_and_weekdays(rng):
    times = [NEW_YEAR + dt.timedelta(seconds=int(s)) for s in rng.integers(0, 60 * 86400, ROWS)]
    odds = [3.0 * (t.hour >= 18) + 3.0 * (t.weekday() >= 5) - 1.5 for t in times]
    return {"seen": [f"{t:%d/%m/%Y %H:%M}" for t in times]}, np.array(odds)


def seconds_apart(rng):
    shown, quick = 1767225600 + rng.integers(0, 90 * 86400, ROWS), rng.integers(0, 2, ROWS)
    return {"shown_at": shown, "clicked_at": shown + np.where(quick, 1, 30)}, 6.0 * quick - 3


def tags(rng):
    effects, chosen = (
        1.5 * rng.normal(size=30),
        [rng.permutation(30)[: rng.integers(1, 6)] for _ in range(ROWS)],
    )
    return {"tags": ["|".join(f"t{t}" for t in c) for c in chosen]}, np.array(
        [effects[c].sum() for c in chosen]
    )


def reviews(rng):
    effects, chosen = rng.normal(size=60), [rng.permutation(60)[: rng.integers(5, 20)] for _ in range(ROWS)]
    texts = [" ".join(f"word{w}" for w in c).capitalize() + "." for c in chosen]
    return {"review": texts}, np.array([effects[c].sum() for c in chosen])


@pytest.mark.parametrize(
    "make",
    [ids, sentinel, heavy_tail, curve, money_and_errors, hours_and_weekdays, seconds_apart, tags, reviews],
)
def test_the_signal_is_found(tmp_path, rng, make):
    columns, odds = make(rng)
    y = draw_labels(rng, odds)
    test = train(tmp_path / "job", *split_table(tmp_path, **columns, y=y), *LOGISTIC)["test"]
    odds, y = odds[4::5], y[4::5]
    assert test["auc"] > auc(odds, y) - 0.025 > 0.75
    assert test["logloss"] < np.mean(np.logaddexp(0, np.where(y, -odds, odds))) + 0.05


def test_dates_across_new_year_and_wild_values_do_no_harm(tmp_path, rng):
    x = rng.normal(size=ROWS).round(3)
    days = [f"{NEW_YEAR - dt.timedelta(days=int(d)):%Y%m%d}" for d in rng.integers(1, 15, ROWS)]
    train(tmp_path / "job", write_table(tmp_path / "a.csv", day=days, x=x, y=draw_labels(rng, x)), *LOGISTIC)
    new = write_table(
        tmp_path / "b.csv", day=[20260102, 20991231, 20260102, 20260102], x=[0, 0, x.max(), 1e30]
    )
    soon, far, largest, wild = predict_numbers(tmp_path / "job", new)
    assert [soon, far] == pytest.approx([0.5, 0.5], abs=0.12)
    assert wild == largest < 0.999


def test_linear_is_least_squares_on_whole_and_skewed_numbers(tmp_path, rng):
    x = np.column_stack([rng.integers(0, 20, 400), np.exp(2 * rng.normal(size=400)).round(2), np.ones(400)])
    y = np.sin(x[:, 0]) + 0.1 * x[:, 1]
    data = write_table(tmp_path / "a.csv", rooms=x[:, 0].astype(int), area=x[:, 1], y=y)
    train(tmp_path / "job", data, "--model", "linear")
    assert predict_numbers(tmp_path / "job", data) == pytest.approx(
        x @ np.linalg.lstsq(x, y, None)[0], abs=0.05
    )


def test_true_false_and_null_have_one_meaning(tmp_path, rng):
    new, city = rng.integers(0, 2, 400), rng.choice(["Oslo", "Rome", "NULL"], 400)
    y = draw_labels(rng, 4.0 * new - 2 + (city == "NULL"))
    labels = [[["False", "True"], ["false", "true"]][i % 2][label] for i, label in enumerate(y)]
    data = write_table(tmp_path / "a.csv", new=new.astype(bool), city=city, y=labels)
    other = write_table(tmp_path / "b.csv", new=new, city=np.char.replace(city, "NULL", "\\N"), y=y)
    result = train(tmp_path / "job", data, "--test", other, *LOGISTIC)
    assert result["test"]["auc"] == result["train"]["auc"] > 0.85

    renamed = write_table(
        tmp_path / "c.csv", new=np.where(new, "t", "f"), city=np.where(city == "Oslo", "OSL", "ROM")
    )
    remarks = kilter("predict", tmp_path / "job", renamed).stderr
    assert "column 'city' mostly has values that the training data did not" in remarks
    assert "'new'" not in remarks
    gap = write_table(tmp_path / "d.csv", x=range(5), y=["cat", "dog", "\\N", "cat", "dog"])
    assert "line 4: the label, column 'y', is missing" in refusal(
        "train", gap, *LOGISTIC, "--out", tmp_path / "no", status=1
    )


def test_a_late_second_currency_is_not_taken_for_the_first(tmp_path):
    prices = [f"${n % 90}.50" for n in range(12000)]
    data = write_table(tmp_path / "a.csv", price=[*prices, "¥900"], y=np.arange(12001) % 2)
    assert "it has more than one currency" in kilter("data", "stats", data).stderr
    assert "currency" not in kilter("data", "stats", data, "--numeric", "price").stderr


MEASURES = {
    "weight": lambda n: f"{n / 10} kg",
    "distance": lambda n: f"{n:,} km",
    "area": lambda n: f"{n}m2",
    "lap": lambda n: f"{n // 60}:{n % 60:02}",
    "wait": lambda n: str(dt.timedelta(seconds=97 * n)),
    "balance": lambda n: f"{abs(n - 1000)}.00" + "-" * (n < 1000),
}


@pytest.mark.parametrize("name", MEASURES)
def test_numbers_with_a_unit_are_numbers(tmp_path, rng, name):
    amounts = rng.integers(0, 9000, 300).tolist()
    data = write_table(tmp_path / "a.csv", **{name: list(map(MEASURES[name], amounts))}, y=amounts)
    figures = train(tmp_path / "job", data, "--model", "linear")["train"]
    assert figures["mse"] < 1e-6 * figures["constant_mse"]


def test_new_data_in_another_unit_is_noticed(tmp_path):
    amounts = range(1, 101)

    def table(price="{} €", mass="{} kg", share="{}%", y="£{}"):
        columns = {"price": price, "mass": mass, "share": share, "y": y}
        cells = {name: [form.format(n) for n in amounts] for name, form in columns.items()}
        return write_table(tmp_path / "a.csv", **cells)

    train(job := tmp_path / "job", table(), "--model", "linear", "--epochs", 5)
    same, alike = kilter("predict", job, table()), kilter("predict", job, table("EUR {}", "{}"))
    assert (alike.stdout, alike.stderr) == (same.stdout, "")
    assert "'$1' is not a number in €" in refusal("predict", job, table(price="${}"), status=1)
    assert "'1 lb' is not a number in kg" in refusal("predict", job, table(mass="{} lb"), status=1)
    assert "'$1' is not a number in £" in refusal("eval", job, table(y="${}"), status=1)
    assert "'share' mostly has numbers far outside" in kilter("predict", job, table(share="{}")).stderr
    assert "'mass' is empty" in kilter("predict", job, table(mass="")).stderr


def test_a_doubtful_label_or_weight_is_refused(tmp_path):
    x, y = np.arange(200) / 7, np.arange(200) % 2
    cases = [
        (
            {"x": x, "clicked": [*y[:77], 2, *y[78:]]},
            "line 79: the label 'clicked' is '2'",
            ["--positive", 1],
        ),
        ({"clicked": y, "x": x, "is_mobile": y[::-1]}, "'clicked' looks like one", ["--label", "clicked"]),
        (
            {"x": x, "sample_weight": 1 + x, "y": y},
            "'sample_weight' looks like",
            ["--numeric", "sample_weight"],
        ),
        ({"x": x, "weight": 20 - 19 * y, "y": y}, "'weight' looks like", ["--weight", "weight"]),
    ]
    for number, (columns, message, remedy) in enumerate(cases):
        data, out = write_table(tmp_path / "a.csv", **columns), tmp_path / str(number)
        status = 1 if "line" in message else 2
        assert message in refusal("train", data, "--model", "deepfm", "--out", out, status=status)
        assert "auc" in train(out, data, "--model", "deepfm", "--epochs", 1, *remedy)["train"]


def test_predict_says_whose_probability_it_is(tmp_path, rng):
    x = rng.normal(size=300)
    data = write_table(
        tmp_path / "a.csv", x=x, status=np.where(draw_labels(rng, 3 * x - 3), "fraud", "legit")
    )
    train(tmp_path / "usual", data, *LOGISTIC)
    train(tmp_path / "chosen", data, *LOGISTIC, "--positive", "fraud")
    assert "the probability of 'legit'" in kilter("predict", tmp_path / "usual", data).stderr
    assert "the probability of 'fraud'" in kilter("predict", tmp_path / "chosen", data).stderr
    legit = predict_numbers(tmp_path / "usual", data)
    assert legit.mean() > 0.7
    assert predict_numbers(tmp_path / "usual", data, "--positive", "fraud") == pytest.approx(
        1 - legit, abs=1e-6
    )
    assert predict_numbers(tmp_path / "chosen", data) == pytest.approx(1 - legit, abs=0.02)
    assert "no class 'spam'" in refusal("predict", tmp_path / "usual", data, "--positive", "spam")


def test_one_of_several_classes_has_a_probability(tmp_path):
    data = write_table(tmp_path / "a.csv", x=np.arange(90) % 3, y=["cat", "dog", "eel"] * 30)
    train(tmp_path / "job", data, *LOGISTIC)
    chances = [
        predict_numbers(tmp_path / "job", data, "--positive", name)[:3] for name in ("cat", "dog", "eel")
    ]
    assert np.sum(chances, axis=0) == pytest.approx([1, 1, 1])
    assert list(np.argmax(chances, axis=0)) == [0, 1, 2]


def without_units(job):
    """Gives a model's header and weights, less the units, which shards of bare numbers cannot pass on."""
    model = (job / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(model[:8], "little")
    header = json.loads(model[8:end])
    columns = json.loads(header["__metadata__"].pop("kilter.columns"))
    for column in columns["columns"]:
        column.pop("unit", None)
    return header, columns, model[end:]


def test_each_choice_is_shown_and_shards_keep_it(tmp_path, rng):
    columns = {}
    for make in (ids, heavy_tail, money_and_errors, hours_and_weekdays, seconds_apart, tags, reviews):
        columns |= make(rng)[0]
    data = write_table(tmp_path / "a.csv", **columns, new=rng.random(ROWS) < 0.5, y=rng.integers(0, 2, ROWS))
    job = ["--model", "deepfm", "--epochs", 1]
    stats = kilter("data", "stats", data).stdout
    summary = kilter("train", data, *job, "--workers", 1, "--out", tmp_path / "table").stderr
    for line in [
        "--numeric chooses): app",
        "heavy tails or outliers: amount",
        "weekday: seen",
        "keeps it): row_id",
    ]:
        assert line in stats
        assert line in summary
    for line in [
        "time: seen (day first)",
        "list: tags (30 items)",
        "text: review (60 words)",
        "boolean: new",
    ]:
        assert line in summary
    assert "chooses): app" not in kilter("data", "stats", data, "--numeric", "app").stdout

    assert kilter("data", "convert", data, "--out", f"{tmp_path}/shards/", "--shards", 3).returncode == 0
    train(tmp_path / "sharded", tmp_path / "shards", *job)
    assert without_units(tmp_path / "table") == without_units(tmp_path / "sharded")
