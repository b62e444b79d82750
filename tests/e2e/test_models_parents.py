"""Built-in models that go on --from an earlier job."""

import json
import shlex
import shutil

import numpy as np
import pytest
from jobs import model_of, tensor
from models_support import (
    auc,
    draw_labels,
    kilter,
    names,
    predict_numbers,
    refusal,
    train,
    write_table,
)

DEEPFM = ["--model", "deepfm", "--label", "click", "--dim", 4, "--hidden", 8, "--batch-size", 64]


def clicks(seed, count=1000):
    """Columns by name. A few users are common, and most are rare."""
    rng = np.random.default_rng(seed)
    user, item, hint = (rng.random(count) ** 3 * 400).astype(int), *rng.integers(0, 8, (2, count))
    price, age = rng.normal(size=(2, count))
    click = draw_labels(rng, 2 * (user % 2) - item / 4 + price + 3 * (hint % 2) + 2 * age - 1.5)
    return {
        "user": names("u", user),
        "item": names("i", item),
        "price": price.round(3),
        "click": click,
        "hint": names("h", hint),
        "age": age.round(3),
    }


def write(path, columns, order=("user", "item", "price", "click")):
    return write_table(path, **{name: columns[name] for name in order})


def tensor_bytes(job):
    content = model_of(job)
    return content[8 + int.from_bytes(content[:8], "little") :]


def predicts_alike(parent, child, data):
    """A new key starts with a small random row, as in any column."""
    return np.abs(predict_numbers(parent, data) - predict_numbers(child, data)).mean() < 0.02


@pytest.fixture(scope="module")
def monday(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monday")
    train(folder / "job", write(folder / "monday.csv", clicks(1)), *DEEPFM, "--epochs", 3)
    return folder / "job"


@pytest.mark.parametrize("optimizer", [["--optimizer", "adam"], ["--optimizer", "adagrad"], []])
def test_two_epochs_and_two_more_are_four(tmp_path, optimizer):
    data = write(tmp_path / "clicks.csv", clicks(1))
    flags = [data, *DEEPFM, *optimizer, "--schedule", "constant", "--seed", 7, "--evict-steps", 9]
    flags += ["--admit-count", 2]
    train(tmp_path / "four", *flags, "--epochs", 4)
    train(tmp_path / "two", *flags, "--epochs", 2, "--servers", 2)
    # The flags that are left out have the parent's values.
    again = flags if optimizer else [data]
    train(tmp_path / "more", *again, "--epochs", 2, "--from", tmp_path / "two", "--servers", 3)
    assert tensor_bytes(tmp_path / "more") == tensor_bytes(tmp_path / "four")
    before, after = (set(tensor(tmp_path / job, "features.keys")) for job in ("two", "four"))
    assert before - after, "nothing was evicted"


@pytest.mark.parametrize("parent_is", ["job", "file"])
def test_new_columns_join_without_disturbing_the_others(monday, tmp_path, parent_is):
    parent = monday if parent_is == "job" else monday / "model.safetensors"
    data = write(tmp_path / "wide.csv", clicks(2), ["age", "click", "hint", "price", "item", "user"])
    train(tmp_path / "idle", data, "--from", parent, "--max-steps", 1, "--lr", 1e-12, "--servers", 2)
    for name, axis in ("hidden.0.weight", 0), ("linear.weight", 0), ("pairs.factors", 1):
        before, after = tensor(monday, name), tensor(tmp_path / "idle", name)
        is_old = np.abs(after).max(axis) > 1e-9
        assert not is_old.all() and after.compress(is_old, 1 - axis) == pytest.approx(before, abs=1e-9)
    assert predicts_alike(monday, tmp_path / "idle", data)

    train(tmp_path / "child", data, "--from", parent, "--epochs", 5)
    later = clicks(3)
    test = write(tmp_path / "later.csv", later, later)
    scores = [auc(predict_numbers(job, test), later["click"]) for job in (monday, tmp_path / "child")]
    assert scores[1] > scores[0] + 0.1


@pytest.mark.parametrize(
    ("model", "first"), [("mlp", "price"), ("fm", "item"), ("logistic", "price"), ("mlp", "item")]
)
def test_a_parent_may_have_had_no_numbers_or_no_categories(tmp_path, model, first):
    columns = clicks(1)
    narrow = write(tmp_path / "narrow.csv", columns, [first, "click"])
    wide = write(tmp_path / "wide.csv", columns, ["item", "price", "click"])
    train(tmp_path / "parent", narrow, "--model", model, "--label", "click", "--epochs", 3)
    train(tmp_path / "child", wide, "--from", tmp_path / "parent", "--max-steps", 1, "--lr", 1e-12)
    assert predicts_alike(tmp_path / "parent", tmp_path / "child", wide)


def test_a_missing_column_reads_as_missing(monday, tmp_path):
    columns = clicks(2)
    absent = write(tmp_path / "absent.csv", columns, ["click", "user"])
    empty = write(tmp_path / "empty.csv", {**columns, "item": [""] * 1000, "price": [""] * 1000})
    for data in absent, empty:
        train(tmp_path / data.stem, data, "--from", monday, "--epochs", 1)
    for name in "hidden.0.weight", "features.keys", "features.rows":
        assert np.array_equal(tensor(tmp_path / "absent", name), tensor(tmp_path / "empty", name))


def test_data_of_something_else_is_refused(monday, tmp_path):
    columns = clicks(2)
    columns |= {"mobile": clicks(3)["click"], "visitor": columns["user"]}
    unlabelled = write(tmp_path / "unlabelled.csv", columns, ["user", "item", "price", "mobile"])
    renamed = write(tmp_path / "renamed.csv", columns, ["visitor", "age", "click"])
    flags = ["--from", monday, "--epochs", 1]
    said = refusal("train", unlabelled, *flags, "--out", tmp_path / "a")
    assert "lacks the parent model's label, 'click'" in said
    said = refusal("train", renamed, *flags, "--out", tmp_path / "b")
    assert "none of the parent model's inputs, such as 'user'" in said
    assert train(tmp_path / "c", unlabelled, *flags, "--label", "mobile")["state"] == "done"


def test_a_day_without_a_click_is_no_divergence(monday, tmp_path):
    quiet = write(tmp_path / "quiet.csv", {**clicks(2), "click": [0] * 1000})
    figures = train(tmp_path / "child", quiet, "--from", monday, "--max-steps", 1)["train"]
    assert figures["logloss"] > 2 * figures["constant_logloss"] + 0.1
    wild = ["--epochs", 1, "--lr", 1000, "--out", tmp_path / "wild"]
    assert "has diverged" in refusal(
        "train", monday.with_name("monday.csv"), "--from", monday, *wild, status=1
    )


def test_a_child_is_not_judged_by_records_that_its_parent_trained_on(monday, tmp_path):
    same, new = monday.with_name("monday.csv"), write(tmp_path / "new.csv", clicks(2))
    parent, out = tmp_path / "parent", ["--out", tmp_path / "refused"]
    for flags in ([], ["--valid", "10%", "--epochs", 1]):
        assert "give --epochs with no --valid" in refusal("train", same, "--from", monday, *flags, *out)
    first = train(parent, new, "--from", monday, "--valid", "20%", "--epochs", 1)
    for flags in (["--valid", "10%"], ["--seed", 1]):
        assert "hold out the same records" in refusal("train", new, "--from", parent, *flags, *out)
    still = train(tmp_path / "still", new, "--from", parent, "--patience", 1, "--lr", 1e-12)
    assert still["valid"]["logloss"] == pytest.approx(first["valid"]["logloss"], abs=1e-5)


def test_validation_files_are_never_trained_on(monday, tmp_path):
    one, two = write(tmp_path / "one.csv", clicks(2)), write(tmp_path / "two.csv", clicks(3))
    link, out = tmp_path / "link.csv", tmp_path / "job"
    link.symlink_to(one)
    for flags in ([one, "--valid", link], [one, two, "--valid", one, "--test", two]):
        assert f"{one} is also training data" in refusal("train", *flags, "--from", monday, "--out", out)
        assert not out.exists()
    assert train(out, one, two, "--valid", link, "--from", monday, "--epochs", 1)["samples"] == 1000


def test_a_seed_of_0_is_not_the_parents(monday, tmp_path):
    def seed(name, *flags):
        train(tmp_path / name, monday.with_name("monday.csv"), "--max-steps", 1, *flags)
        return json.loads((tmp_path / name / "spec.json").read_text())["settings"]["--seed"]

    assert seed("parent", *DEEPFM, "--seed", 7) == "7"
    assert seed("left-out", "--from", tmp_path / "parent") == "7"
    assert seed("zero", "--from", tmp_path / "parent", "--seed", 0) == "0"


def test_a_day_without_clicks_is_pointed_out(monday, tmp_path):
    quiet = write(tmp_path / "quiet.csv", {**clicks(2), "click": [0] * 1000})
    done = kilter("train", quiet, "--from", monday, "--epochs", 1, "--workers", 1, "--out", tmp_path / "job")
    assert done.returncode == 0, done.stderr
    assert "warning: every record has the label '0'" in done.stderr


def test_a_handful_of_records_does_not_undo_the_parent(monday, tmp_path):
    result = train(tmp_path / "child", write(tmp_path / "few.csv", clicks(2, 5)), "--from", monday)
    assert result["steps"] == 1


def test_refused_data_leaves_no_copy_in_a_finished_folder(monday, tmp_path):
    def cached():
        return {path.name for path in (monday / "data").iterdir() if "-pin-" not in path.name}

    before, other = cached(), write(tmp_path / "other.csv", clicks(2))
    assert "holds a different job" in refusal("train", other, *DEEPFM, "--epochs", 3, "--out", monday)
    assert cached() == before


def test_a_parent_that_stopped_early_gives_its_best_model(tmp_path):
    data = write(tmp_path / "clicks.csv", clicks(1))
    parent = train(tmp_path / "parent", data, *DEEPFM, "--valid", "20%", "--patience", 2, "--lr", 0.1)
    assert parent["best_step"] < parent["steps"]
    child = train(tmp_path / "child", data, "--from", tmp_path / "parent", "--max-steps", 1, "--lr", 1e-12)
    assert child["lineage"][0]["step"] == parent["best_step"]
    before, after = (tensor(tmp_path / job, "output.weight") for job in ("parent", "child"))
    assert after == pytest.approx(before, abs=1e-6)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--model", "fm"], "--model is deepfm"),
        (["--dim", 8], "--dim is 4"),
        (["--hidden", "8,8"], "--hidden is 8"),
        (["--task", "regression"], "--task is classification"),
    ],
)
def test_another_architecture_is_refused_with_nothing_written(monday, out, flags, said):
    error = refusal("train", monday.with_name("monday.csv"), "--from", monday, *flags, "--out", out)
    assert f"cannot start from {monday}, which has another architecture: its {said}." in error
    assert not out.exists()


def test_a_finished_folder_prints_the_command_that_was_meant(monday, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(monday, "job")
    same, new = monday.with_name("monday.csv"), write(tmp_path / "next day.csv", clicks(2))

    def suggested(data, epochs):
        said = refusal("train", data, *DEEPFM, "--epochs", epochs, "--out", "job")
        return shlex.split(said.partition(", run: ")[2])

    def meant(data, epochs):
        words = ["kilter", "train", data, *DEEPFM, "--epochs", epochs, "--from", "job", "--out", "job-2"]
        return list(map(str, words))

    assert suggested(same, 5) == meant(same, 2)
    assert suggested(new, 3) == meant(new, 3)
    assert kilter(*meant(new, 3)[1:]).returncode == 0
    assert json.loads((tmp_path / "job-2/result.json").read_text())["lineage"][0]["step"] == 48
    assert model_of(tmp_path / "job") == model_of(monday)

    shutil.rmtree("job")
    assert "already done" in kilter(*meant(new, 3)[1:]).stderr
