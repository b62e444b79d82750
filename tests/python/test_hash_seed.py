"""Python workers number a set of strings alike, however they were started."""

import contextlib
import os
import subprocess
import sys
import textwrap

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


UNCHECKED = TRAINING.replace('    client.add_fingerprint("the numbering", numbers)\n', "")
INDIRECT = "import functools\nmake = functools.partial(kilter.Client, out='job')\n"


@pytest.mark.parametrize(
    "script",
    [
        "import utils\n" + IMPORTS + UNCHECKED,
        "import os\nos.environ['PYTHONHASHSEED'] = '42'\n" + IMPORTS + UNCHECKED,
        "import os\nos.chdir('sub')\n" + IMPORTS + UNCHECKED,
        "def main():\n" + textwrap.indent(IMPORTS + UNCHECKED, "    ") + "main()\n",
        IMPORTS + INDIRECT + UNCHECKED.replace("kilter.Client", "make").replace(', out="job"', ""),
    ],
    ids=["own module", "seed set too late", "other folder", "in a function", "known only at the call"],
)
def test_a_resumed_script_has_the_launchers_seed_whatever_ran_first(script, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "utils.py").write_text("import logging\nlog = logging.getLogger(__name__)\n")
    (tmp_path / "train.py").write_text(script + "import sys\nprint(sys.flags.hash_randomization)\n")
    run(sys.executable, "train.py", "stop")
    assert run(sys.executable, "train.py").stdout == "right\n0\n"


def test_without_a_restart_only_a_script_that_goes_through_a_set_is_refused():
    run(sys.executable, "-c", IMPORTS + UNCHECKED, "stop")
    assert "the hash seed" in run(sys.executable, "-c", IMPORTS + UNCHECKED, status=1).stderr

    harmless = (IMPORTS + UNCHECKED).replace("list(set(NAMES))", "sorted(list(set(NAMES)))")
    harmless = harmless.replace('"job"', '"other"') + "seen = set()\nseen.add(1 in seen)\n"
    run(sys.executable, "-c", harmless, "stop")
    assert run(sys.executable, "-c", harmless).stdout == "right\n"


@pytest.mark.parametrize(
    ("before", "after", "seed"),
    [
        ("class Config:\n    line = sys.stdin.readline()\n", "line = Config.line\n", 1),
        ("def read(line=input()):\n    return line\n", "line = read()\n", 1),
        ("line = open(sys.argv[1]).read()\n", "", 1),
        ("", "line = input()\n", 0),
    ],
    ids=["class body", "default argument", "named by an argument", "after the import"],
)
def test_a_restart_loses_no_input(before, after, seed, tmp_path):
    (tmp_path / "script.py").write_text(f"import sys\n{before}{IMPORTS}{after}print(line.strip())\n{REPORT}")
    command = [sys.executable, "script.py", *(["/dev/stdin"] if "argv" in before else [])]
    done = subprocess.run(command, input="7\n", capture_output=True, text=True, timeout=TIMEOUT, check=True)
    assert done.stdout == f"7\n{seed}\n"


FORKING = "import os, sys\nif os.fork():\n    sys.exit(os.wait()[1])\n"
PARENT = "import subprocess\nchild = subprocess.Popen(['true'])\n"


@pytest.mark.parametrize(
    ("words", "script", "said"),
    [
        ("script.py", IMPORTS + REPORT, "0\n"),
        ("script.py", "import quiet\n" + IMPORTS + REPORT, "0\n"),
        ("script.py", FORKING + IMPORTS + REPORT, "1\n"),
        ("script.py", PARENT + IMPORTS + REPORT, "1\n"),
        ("script.py", IMPORTS + REPORT.replace("Client", "Files"), "1\n"),
        ("script.py", IMPORTS + REPORT.replace(", out='job'", ""), "1\n"),
        ("-", IMPORTS + REPORT, "1\n"),
        ("/dev/stdin", IMPORTS + REPORT, "1\n"),
        ("-R script.py", IMPORTS + REPORT, "1\n"),
        ("-m cProfile -o profile script.py", IMPORTS + REPORT, "1\n"),
    ],
    ids=[
        *("trainer", "own module", "forked", "with a child", "reader", "temporary job"),
        *("piped", "/dev/stdin", "-R", "under a tool"),
    ],
)
def test_only_a_training_script_that_loses_nothing_is_started_again(words, script, said, tmp_path):
    (tmp_path / "script.py").write_text(script)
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
