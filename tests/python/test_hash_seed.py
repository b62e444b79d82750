"""Python workers number a set of strings alike, however they were started."""

import contextlib
import os
import subprocess
import sys

import pytest
from running import KILTER, ROOT, TIMEOUT, run, started

IMPORTS = '''"""A docstring, constants and imports may come before Kilter."""
import os, sys, time
NAMES = [f"tree{i}" for i in [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]]
import numpy as np
import kilter
'''
TRAINING = """
numbers = [list(set(NAMES)).index(name) for name in NAMES]
learnt = np.zeros(len(NAMES), np.float32)
with kilter.Client(8, batch_size=2, slots=2, epochs=10, out="job") as client:
    client.add_parameter("learnt", learnt, kilter.Optimizer("sgd", lr=0.5))
    client.add_fingerprint("the numbering", numbers)
    for task in client.tasks():
        if task.step == 5 and "stop" in sys.argv:
            sys.exit()
        (client.folder / f"worker-{os.getpid()}").touch()
        while "pair" in sys.argv and task.step == 5 and len(list(client.folder.glob("worker-*"))) < 2:
            time.sleep(0.01)
        client.submit(0, {"learnt": learnt - numbers})
print("right" if np.allclose(learnt, numbers, atol=1e-4) else "wrong")
"""
REPORT = "print(sys.flags.hash_randomization)\nif len(NAMES) > 99: kilter.Client(1, out='job')\n"


@pytest.fixture(autouse=True)
def no_seed_given(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def python(tmp_path):
    """An interpreter that finds Kilter and NumPy without PYTHONPATH."""
    run(sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", "venv")
    paths = [str(ROOT / "python"), *(path for path in sys.path if path.endswith("-packages"))]
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "kilter.pth").write_text("\n".join(paths))
    return tmp_path / "venv/bin/python"


@pytest.mark.parametrize("words", ["train.py", "-E train.py", "-uIm train", "-X utf8 -I train.py"])
def test_workers_that_are_started_by_hand_agree(words, python, tmp_path):
    if "I" in words and sys.version_info < (3, 11):
        words = words.replace("I", "E")  # Without -P there is nothing to put in the place of -I.
    for folder in tmp_path, next(tmp_path.glob("venv/lib/*/site-packages")):
        (folder / "train.py").write_text(IMPORTS + TRAINING)
    environment = os.environ | {"KILTER_OUT": str(tmp_path / "job")}
    with contextlib.ExitStack() as stack:
        stack.enter_context(started(KILTER, "run", "--workers=0", "--quiet", "--out=job"))
        command = python, *words.split(), "pair"
        workers = [
            stack.enter_context(started(*command, env=environment, stdout=subprocess.PIPE)) for _ in range(2)
        ]
        assert [worker.communicate(timeout=TIMEOUT)[0] for worker in workers] == ["right\n"] * 2


def test_a_plain_run_resumes_with_the_same_numbering_and_says_when_it_is_done(tmp_path):
    (tmp_path / "train.py").write_text(IMPORTS + TRAINING)
    assert run(sys.executable, "train.py", "stop").stdout == ""
    resumed, again = run(sys.executable, "train.py"), run(sys.executable, "train.py")
    supervised = run(KILTER, "run", "--quiet", "--out=job", "--workers=1", "--", sys.executable, "train.py")
    assert resumed.stdout == again.stdout == "right\n"
    assert [each.stderr.count("nothing is trained") for each in (resumed, again, supervised)] == [0, 1, 1]


def test_a_seed_that_cannot_be_fixed_is_refused_with_the_remedy():
    run(sys.executable, "-c", IMPORTS + TRAINING, "stop")
    said = run(sys.executable, "-c", IMPORTS + TRAINING, status=1).stderr
    assert "ConflictError" in said
    assert "the numbering differs from the job's" in said
    assert "PYTHONHASHSEED=0" in said


@pytest.mark.parametrize(
    ("words", "script", "said"),
    [
        ("script.py", IMPORTS + REPORT, "0\n"),
        ("script.py", "import quiet\n" + IMPORTS + REPORT, "0\n"),
        ("script.py", "print('once')\n" + IMPORTS + REPORT, "once\n1\n"),
        ("script.py", "import loud\n" + IMPORTS + REPORT, "once\n1\n"),
        ("script.py", IMPORTS + REPORT.replace("Client", "Files"), "1\n"),
        ("script.py", IMPORTS + REPORT.replace(", out='job'", ""), "1\n"),
        ("-", IMPORTS + REPORT, "1\n"),
        ("/dev/stdin", IMPORTS + REPORT, "1\n"),
        ("-R script.py", IMPORTS + REPORT, "1\n"),
        ("-m cProfile -o profile script.py", IMPORTS + REPORT, "1\n"),
    ],
    ids=[
        *("trainer", "own module", "earlier output", "own module's output", "reader", "temporary job"),
        *("piped", "/dev/stdin", "-R", "under a tool"),
    ],
)
def test_only_a_script_that_cannot_notice_is_started_again(words, script, said, tmp_path):
    (tmp_path / "script.py").write_text(script)
    (tmp_path / "loud.py").write_text("print('once', flush=True)\n")
    (tmp_path / "quiet.py").write_text("SIZE = 3\nif __name__ == '__main__':\n    print(SIZE)\n")
    command = [sys.executable, *words.split()]
    done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=TIMEOUT, check=True)
    assert done.stdout == said


def test_a_seed_and_an_isolation_that_the_user_chose_are_kept(python, tmp_path):
    probe = "print(hash('oak'), sys.flags.no_user_site, '/injected' in sys.path)\n"
    (tmp_path / "script.py").write_text(IMPORTS + probe + REPORT)
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": "/injected"}
    wanted = run(python, "-c", "print(hash('oak'))", env=environment).stdout.strip()
    assert run(python, "script.py", env=environment).stdout == f"{wanted} 0 True\n1\n"
    assert run(python, "-sE", "script.py", env=environment).stdout == f"{wanted} 1 False\n1\n"
