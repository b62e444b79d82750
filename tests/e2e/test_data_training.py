"""The form of a file changes nothing in the model that it trains."""

import json
import subprocess

import data_files as files
import numpy as np
from jobs import KILTER
from test_data import CLEAN, FORMS, data, save, shared

__all__ = ["save", "shared"]  # fixtures


def train(out, *arguments):
    command = [
        KILTER,
        "train",
        *map(str, arguments),
        "--out",
        str(out),
        "--epochs=2",
        "--workers=1",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_forms_of_a_table_train_to_one_model(save, tmp_path):
    flags = ["--model=logistic", "--batch-size=8"]
    sources = [save(FORMS[form], form) for form in ("clean", "thousands points", "gzip", "padded title")]
    hashes = [train(tmp_path / f"job{n}", source, *flags)["model_sha256"] for n, source in enumerate(sources)]
    skipped = train(tmp_path / "skipped", save(CLEAN + "short\n"), "--skip-bad=1", *flags)
    other = train(tmp_path / "other", save(CLEAN.replace("yes", "no", 1)), *flags)
    assert set(hashes) == {skipped["model_sha256"]} != {other["model_sha256"]}


def test_shards_train_to_the_model_of_their_source(save, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (30, 3, 3)).astype("u1")
    labels = save(files.idx(np.arange(30, dtype="u1") % 3), "labels")
    cases = [
        (FORMS["decimal commas"], ["--label=size", "--categorical=count"], "linear"),
        ("".join(f"{'+-'[n % 2]}1 {n % 5}:0.{n} {2**63 + n % 2}:1\n" for n in range(30)), [], "fm"),
        (files.idx(images), ["--label", labels], "mlp"),
    ]
    for content, flags, model in cases:
        source, shards = save(content), f"{tmp_path}/{model}/"
        data("convert", source, *flags, "--out", shards, "--shards=4")
        direct = train(tmp_path / f"{model}-source", source, *flags, "--model", model, "--batch-size=8")
        converted = train(tmp_path / f"{model}-shards", shards, "--model", model, "--batch-size=8")
        assert direct["model_sha256"] == converted["model_sha256"], model


def test_raw_adult_trains_and_tests_as_it_is(shared, tmp_path):
    adult = shared / "adult"
    raw = train(
        tmp_path / "raw", adult / "adult.data.gz", "--test", adult / "adult.test.gz", "--model=logistic"
    )
    tidy = train(
        tmp_path / "tidy", adult / "adult-train.csv", "--test", adult / "adult-test.csv", "--model=logistic"
    )
    assert raw["test"] == tidy["test"] and raw["test"]["auc"] > 0.89
