"""Every fuzz target runs on its seeds. CI runs this in the build with sanitizers too."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import KILTER

FUZZ = Path(__file__).parents[1] / "fuzz"
REPLAY = KILTER.parent / "tests/fuzz_replay"


def output_of(*words, **variables):
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{variables}\n{done.stdout}{done.stderr}"
    return done.stdout.splitlines()


@pytest.fixture
def targets():
    return output_of(REPLAY)


def test_every_target_in_the_sources_is_built_in(targets):
    tables = [
        table
        for source in FUZZ.glob("*.c")
        for table in re.findall(r"fuzz_target \w+\[\] =(.*?);", source.read_text(), re.DOTALL)
    ]
    assert sorted(re.findall(r'"(\w+)"', "".join(tables))) == sorted(set(targets)) != []


def test_every_target_has_seeds_and_survives_them(targets, tmp_path):
    output_of(sys.executable, FUZZ / "seeds.py", KILTER, tmp_path)
    corpus = tmp_path / "corpus"
    assert sorted(folder.name for folder in corpus.iterdir()) == sorted(targets)
    for target in targets:
        seeds = sorted(map(str, (corpus / target).iterdir()))
        assert seeds, f"tests/fuzz/seeds.py has no seed for {target}"
        assert output_of(REPLAY, *seeds, FUZZ_TARGET=target, FUZZ_JOB=str(tmp_path / "job")) == seeds
