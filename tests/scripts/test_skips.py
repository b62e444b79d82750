"""A user's tests skip what cannot run, and CI's fail unless .ci/may-skip allows the skip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import KILTER

ROOT = Path(__file__).parents[2]
SKIPPING_TESTS = {
    "test_collection.py": "import pytest\npytest.importorskip('no_such_module')\n",
    "test_others.py": """
import pytest

@pytest.fixture
def tool():
    pytest.skip("no tool")

def test_fixture(tool): pass
def test_call(): pytest.skip("no time")

@pytest.mark.skipif(True, reason="no wish")
def test_mark(): pass

@pytest.mark.xfail(reason="no luck")
def test_xfail(): assert False

def test_data(): pytest.skip("KILTER_TEST_DATA is not set")
""",
}

pytestmark = pytest.mark.slow


@pytest.fixture
def checkout(tmp_path):
    """The files that decide on skips, in a folder that has no public data beside it."""
    folder = tmp_path / "kilter"
    for name in "Makefile", ".ci/may-skip", "tests/conftest.py", "tests/pytest.ini":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def run(checkout, *words, in_ci, **variables):
    """Gives the exit status and all the output."""
    environment = {"PATH": os.environ["PATH"], "COLUMNS": "400", **variables}
    if in_ci:
        environment["KILTER_SKIP_CHECK"] = str(checkout / ".ci/may-skip")
    done = subprocess.run(words, cwd=checkout, env=environment, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def write_script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("in_ci", "flag", "status", "summary"),
    [
        (False, "--numprocesses=0", 0, " 5 skipped, 1 xfailed in "),
        (True, "--continue-on-collection-errors", 1, " 2 failed, 1 skipped, 3 errors in "),
        (True, "--numprocesses=1", 1, " 2 failed, 1 skipped, 3 errors in "),
    ],
)
def test_every_kind_of_pytest_skip_fails_in_ci_alone(checkout, in_ci, flag, status, summary):
    for name, text in SKIPPING_TESTS.items():
        (checkout / "tests" / name).write_text(text)
    got, output = run(checkout, sys.executable, "-m", "pytest", flag, "tests", in_ci=in_ci)
    assert got == status and summary in output, output
    assert all(reason in output for reason in ("no_such_module", "no tool", "no time", "no wish", "no luck"))


def test_a_cmocka_skip_fails_in_ci_alone(checkout):
    program = KILTER.parent / "tests/skipping"
    status, output = run(checkout, program, in_ci=False)
    assert status == 0 and "[  SKIPPED ] test_that_skips" in output
    status, output = run(checkout, program, in_ci=True)
    assert status == 1 and "skipping.c::test_that_skips" in output
    assert run(checkout, program, in_ci=False, KILTER_SKIP_CHECK="true")[0] == 0
    assert run(checkout, program, in_ci=False, KILTER_SKIP_CHECK="/no/such/check")[0] == 1


@pytest.mark.parametrize(
    ("target", "sanitizers", "reason"),
    [
        ("test-core", "", "watch-tools could not install"),
        ("test-python", "", "there is no PyTorch"),
        ("test-python", "address", "built with sanitizers"),
        ("test-k8s", "address", "without sanitizers"),
    ],
)
def test_a_skip_of_the_makefile_fails_in_ci_alone(checkout, target, sanitizers, reason):
    scripts = {
        "packages": "",
        "ctest": "",
        "parquet-tools": "",
        "predictor-tools": "",
        "s3-tools": "",
        "watch-tools": "exit 1",
        "torch-env": "exit 3",
    }
    for name, body in scripts.items():
        write_script(checkout / "scripts" / name, body)
    (checkout / "build").mkdir()
    (checkout / "build/CMakeCache.txt").write_text(f"KILTER_SANITIZE:STRING={sanitizers}\n")
    path = f"{checkout}/scripts:{os.environ['PATH']}"
    for in_ci in False, True:
        status, output = run(
            checkout, "make", "--old-file=all", target, "PYTHON=true", in_ci=in_ci, PATH=path
        )
        assert (status, "CI may not skip" in output) == (2 * in_ci, in_ci) and reason in output, output


def test_an_allowed_skip_is_checked_against_the_machine(checkout):
    def is_allowed(reason, *before):
        return run(checkout, *before, ".ci/may-skip", "a test", reason, in_ci=True)[0] == 0

    assert is_allowed("KILTER_TEST_DATA is not set")
    (checkout.parent / "shared/data").mkdir(parents=True)
    assert not is_allowed("KILTER_TEST_DATA is not set")
    cores = os.sched_getaffinity(0)
    assert is_allowed("there is one core", "taskset", "--cpu-list", str(min(cores)))
    assert is_allowed("there is one core") == (len(cores) == 1)


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("if then", "could not start"),
        ("exit 1", "could not start"),
        ("exit 0", "no cluster"),
        (None, "k8s-up"),
    ],
)
def test_a_cluster_that_does_not_start_fails_for_everyone(checkout, script, complaint):
    folder = checkout / "tests/k8s"
    shutil.copytree(ROOT / "tests/k8s", folder, ignore=shutil.ignore_patterns("k8s-up", "__pycache__"))
    if script:
        write_script(folder / "k8s-up", script)
    with (folder / "cluster.py").open("a") as file:
        file.write("def missing_prerequisite(): return None\n")
    words = sys.executable, "-m", "pytest", "--tb=line", "tests/k8s/test_cluster.py"
    status, output = run(checkout, *words, in_ci=False, PYTHONPATH=f"{ROOT}:{ROOT}/tests/e2e")
    errors = [line for line in output.splitlines() if line.startswith("ERROR ")]
    assert status == 1 and errors and all(complaint in line for line in errors), output
