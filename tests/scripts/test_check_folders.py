import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check-folders"
HEADERS = [
    "src/base/a.h",
    "src/job/a.h",
    "src/net/a.h",
    "src/pserver/a.h",
    "include/kilter/a.h",
    "tests/support/a.h",
]


def check(root, source, line):
    for name, text in [*((header, "") for header in HEADERS), (source, f"/* first */\n{line}\n")]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("src/job/b.c", '#include "job/a.h"'),
        ("src/job/b.c", '#include "base/a.h"'),
        ("src/job/b.c", "#include <net/if.h>"),
        ("src/base/b.c", '#include "kilter/a.h"'),
        ("include/kilter/b.h", '#include "kilter/a.h"'),
    ],
)
def test_allowed(tmp_path, source, line):
    result = check(tmp_path, source, line)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("source", "line", "problem"),
    [
        ("src/base/b.c", '#include "job/a.h"', ":2: src/base may not include from src/job"),
        ("src/base/b.c", " # include <job/a.h>", ":2: src/base may not include from src/job"),
        ("src/base/b.h", '#include "../job/a.h"', ":2: src/base may not include from src/job"),
        ("src/job/b.c", '#include "net/a.h"', ":2: src/job may not include from src/net"),
        ("src/master/b.c", '#include "pserver/a.h"', ":2: src/master may not include from src/pserver"),
        ("src/cli/b.c", '#include "support/a.h"', ":2: src/cli may not include from tests/support"),
        ("include/kilter/b.h", '#include "base/a.h"', ":2: include/kilter may not include from src/base"),
        ("src/new/b.c", "", ": src/new has no row in scripts/check-folders"),
    ],
)
def test_refused(tmp_path, source, line, problem):
    result = check(tmp_path, source, line)
    assert (result.returncode, result.stderr) == (1, f"{source}{problem}\n")
