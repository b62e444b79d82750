"""The built-in models as jobs: what decides their bytes, what is refused, and divergence."""

import numpy as np
import pytest
from jobs import CONCRETE, tensor
from models_support import draw_labels, kilter, names, refusal, train, write_table


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    rng = np.random.default_rng(0)
    user, item, price = rng.zipf(1.3, 8000) % 5000, rng.integers(0, 50, 8000), rng.normal(size=8000)
    clicked = draw_labels(rng, price + (user + item) % 2)
    path = tmp_path_factory.mktemp("clicks") / "clicks.csv"
    return write_table(path, user=names("u", user), item=names("i", item), price=price, clicked=clicked)


def table_rows(job):
    return len(tensor(job, "features.keys"))


@pytest.mark.slow
def test_deepfm_is_the_same_on_any_cluster_under_chaos(tmp_path, clicks):
    for epochs in (12, 48, 192):  # a fast machine needs a longer job for the kills to strike
        job = [clicks, "--model", "deepfm", "--batch-size", 256, "--slots", 4, "--epochs", epochs]
        job += ["--admit-count", 3, "--evict-steps", 12]
        folder = tmp_path / f"wild-{epochs}"
        wild = train(folder, *job, "--workers", 4, "--servers", 3, "--chaos", "400ms")
        if len(wild["recoveries"]) >= 3:
            break
    assert len(wild["recoveries"]) >= 3
    assert sum(worker["slots"] > 0 for worker in wild["workers"]) >= 4
    calm = train(tmp_path / "calm", *job, "--workers", 1, "--servers", 1)
    assert calm["samples"] == wild["samples"] == epochs * 8000
    assert (tmp_path / "calm/model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_admission_and_eviction_each_keep_the_table_small(tmp_path, clicks):
    job = [clicks, "--model", "deepfm", "--epochs", 1, "--ignore", "price"]
    cells = [cell for line in clicks.read_text().splitlines()[1:] for cell in line.split(",")[:2]]
    counts = np.unique(cells, return_counts=True)[1]
    train(tmp_path / "all", *job)
    train(tmp_path / "admitted", *job, "--admit-count", 3)
    train(tmp_path / "evicted", *job, "--evict-steps", 2)
    assert table_rows(tmp_path / "all") == len(counts)
    assert table_rows(tmp_path / "admitted") == np.sum(counts >= 3)
    assert 50 < table_rows(tmp_path / "evicted") < len(counts) / 2


def test_ftrl_sets_rare_weights_to_zero(tmp_path, clicks):
    job = [clicks, "--model", "logistic", "--optimizer", "ftrl", "--epochs", 3]
    train(tmp_path / "plain", *job)
    assert train(tmp_path / "sparse", *job, "--l1", 0.02)["train"]["auc"] > 0.7
    assert np.mean(tensor(tmp_path / "plain", "features.rows") == 0) < 0.01
    assert np.mean(tensor(tmp_path / "sparse", "features.rows") == 0) > 0.8


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "adadelta", "adam", "adamw", "rmsprop", "ftrl"])
def test_each_optimizer_learns_at_its_default_rate(tmp_path, clicks, optimizer):
    assert (
        train(tmp_path, clicks, "--model", "logistic", "--optimizer", optimizer, "--epochs", 3)["train"][
            "auc"
        ]
        > 0.72
    )


@pytest.mark.slow
def test_every_setting_changes_the_model_and_cannot_change_on_resuming(tmp_path, clicks):
    job = [clicks, "--model", "deepfm", "--epochs", 1, "--batch-size", 2048]
    changes = """
        --seed=1 --slots=2 --hidden=8 --dim=3 --embedding-l2=1 --task=regression --ignore=price
        --optimizer=sgd --lr=0.02 --schedule=linear --warmup-steps=2 --clip-norm=0.01 --weight-decay=0.1
        --beta1=0.5 --beta2=0.5 --eps=0.1 --table-optimizer=adam --table-lr=0.1 --admit-count=2
        --evict-steps=1
    """
    train(tmp_path / "usual", *job)
    usual = tensor(tmp_path / "usual", "output.weight")
    for number, change in enumerate(changes.split()):
        refusal("train", *job, change, "--out", tmp_path / "usual")
        train(tmp_path / str(number), *job, change)
        assert not np.array_equal(tensor(tmp_path / str(number), "output.weight"), usual), change
    assert "--hidden is 8 here" in refusal("train", *job, "--hidden=8", "--out", tmp_path / "usual")


def test_the_model_does_not_depend_on_paths_or_test_data(tmp_path, clicks):
    copy = tmp_path / "elsewhere.txt"
    copy.write_bytes(clicks.read_bytes())
    job = ["--model", "fm", "--epochs", 1]
    first, second = train(tmp_path / "a", clicks, *job), train(tmp_path / "b", copy, *job, "--test", clicks)
    assert first["model_sha256"] == second["model_sha256"]
    assert second["test"] == pytest.approx(second["train"])


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "--model"),
        ("--model linear --hidden 8", "--hidden"),
        ("--model mlp --hidden 8x4", "--hidden"),
        ("--model mlp --hidden 65536,65536", "--hidden"),
        ("--model linear --dim 8", "--dim"),
        ("--model mlp --numeric age --dim 8", "--dim"),
        ("--model linear --task classification", "--model logistic"),
        ("--model logistic", "--model linear"),
        ("--model linear --mode async --staleness 5000", "--staleness"),
        ("--model linear --staleness 4", "--staleness"),
        ("--model linear --momentum 0.9", "--momentum"),
        ("--model linear --optimizer sgd --beta1 0.8", "--beta1"),
        ("--model linear --beta2 1", "--beta2"),
        ("--model linear --optimizer sgd --nesterov", "--momentum"),
        ("--model linear --l1 0.1", "--l1"),
        ("--model linear --optimizer ftrl --schedule cosine", "--schedule"),
        ("--model linear --lr 0", "--lr"),
        ("--model linear --admit-count 2", "--admit-count"),
        ("--model fm --numeric age --table-lr 0.1", "--table-lr"),
        ("--model linear --batch-size 4 --slots 8", "--slots"),
        ("--model linear --epochs 1 --warmup-steps 1000", "--warmup-steps"),
        ("--model linear --threads 100000", "--threads"),
        ("--model linear --test-label labels", "--test"),
        ("--model linear --ignore 0 --ignore 1", "--ignore 0,1"),
        ("--model linear --categorical 0 --categorical 1", "--categorical 0,1"),
        ("--model linear --test DATA DATA", "--test takes one value"),
        ("--model linear --test DATA --test-label DATA", "--test-label is for IDX"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused_by_name(tmp_path, flags, named):
    words = [CONCRETE if word == "DATA" else word for word in flags.split()]
    assert named in refusal("train", CONCRETE, *words, "--out", tmp_path / "job")
    assert not (tmp_path / "job/model.safetensors").exists()


def test_a_gap_among_text_labels_is_pointed_out(tmp_path):
    data = write_table(tmp_path / "train.csv", x=range(7), ok=["cat", "dog"] * 3 + ["NA"])
    run = kilter("train", data, "--model", "logistic", "--epochs", 1, "--out", tmp_path / "job")
    assert "the label 'NA' (x 1) is a class of its own" in run.stderr


def test_the_result_counts_skipped_records(tmp_path):
    data = write_table(tmp_path / "train.csv", x=[*range(40), "oops", 3], y=[*range(41), ""])
    result = train(tmp_path / "job", data, "--model", "linear", "--epochs", 1, "--skip-bad", 5)
    assert (result["samples"], result["skipped_records"]) == (40, 2)


def test_a_folder_of_data_may_hold_finished_jobs(tmp_path):
    write_table(tmp_path / "train.csv", x=range(40), y=range(40))
    for name in ("first", "second"):
        assert train(tmp_path / name, tmp_path, "--model", "linear", "--epochs", 1)["samples"] == 40


def test_bad_test_data_stops_the_job_before_it_trains(tmp_path):
    data = write_table(tmp_path / "train.csv", x=range(6), kind=["cat", "dog"] * 3)
    test = write_table(tmp_path / "test.csv", x=[1, 2], kind=["cat", "eel"])
    line = refusal("train", data, "--test", test, "--model", "logistic", "--out", tmp_path / "job", status=1)
    assert "test.csv" in line
    assert "eel" in line
    assert not (tmp_path / "job/model.safetensors").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--model linear --optimizer sgd --lr 100",  # the gradients overflow
        "--model mlp --optimizer sgd --lr 1e6",
        "--model fm --lr 100",  # all stays finite
        "--model linear --optimizer sgd --lr 100 --batch-size 1030 --epochs 1",  # the last step does it
    ],
)
def test_a_diverging_job_says_so(tmp_path, flags):
    run = kilter("train", CONCRETE, "--epochs", 20, *flags.split(), "--out", tmp_path)
    assert run.returncode == 1
    assert "diverg" in run.stderr
    assert "--lr" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("model", ["linear", "mlp", "fm", "deepfm"])
def test_one_step_at_the_default_rate_is_no_divergence(tmp_path, model):
    """All the columns are the same, so the first step moves them all the same way."""
    x = np.arange(40)
    columns = {f"x{j}": x for j in range(100)} | {f"c{j}": names("c", x // 20) for j in range(50)}
    result = train(
        tmp_path / "job", write_table(tmp_path / "data.csv", **columns, y=x), "--model", model, "--epochs", 1
    )
    assert result["steps"] == 1
    assert result["train"]["mse"] < x.var()


def test_a_diverging_classifier_says_so(tmp_path, clicks):
    job = [clicks, "--model", "logistic", "--lr", 1e4, "--epochs", 1, "--out", tmp_path]
    assert "--lr" in refusal("train", *job, status=1)
    assert "--lr" in refusal("train", *job, status=1), "a second run must not call it done"
