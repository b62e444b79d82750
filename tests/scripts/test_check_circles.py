import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check-circles"
SHARED = {"x/all.h": "void kl_a(void);\nvoid kl_b(void);\nextern const int kl_table[];\n"}
A_CALLS_B = {"x/a.c": '#include "x/all.h"\nvoid kl_a(void) { kl_b(); }\nconst int kl_table[] = {1};\n'}


def check(root, files):
    for name, text in files.items():
        (root / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "src" / name).write_text(text)
    done = subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    "b",
    [
        "void kl_b(void) {}",
        'void kl_b(void) { puts("kl_a"); /* kl_a() */ }',
        "static void helper(void) {}\nvoid kl_b(void) { helper(); }",
    ],
)
def test_calls_that_go_one_way_pass(tmp_path, b):
    assert check(tmp_path, {**SHARED, **A_CALLS_B, "x/b.c": b}) == (0, "")


@pytest.mark.parametrize(
    ("body", "use"), [("kl_a();", "kl_a"), ("run(kl_a);", "kl_a"), ("f(kl_table);", "kl_table")]
)
def test_a_use_that_goes_back_through_a_shared_header_is_a_circle(tmp_path, body, use):
    found = check(tmp_path, {**SHARED, **A_CALLS_B, "x/b.c": f"void kl_b(void) {{ {body} }}"})
    assert found == (1, f"a circle: x/a uses x/b (kl_b), x/b uses x/a ({use})\n")


def test_includes_make_a_circle_of_three(tmp_path):
    files = {
        "x/a.c": '#include "x/b.h"',
        "x/a.h": "",
        "x/b.h": '#include "y/c.h"',
        "y/c.c": '#include "x/a.h"',
    }
    assert check(tmp_path, files) == (
        1,
        "a circle: x/a uses x/b (x/b.h), x/b uses y/c (y/c.h), y/c uses x/a (x/a.h)\n",
    )


@pytest.mark.parametrize(
    "twin",
    [
        "typedef int slot;",
        "typedef struct {\n    int a;\n} slot;",
        "typedef void slot(int a);",
        "typedef void (*slot)(int a);",
        "typedef KL_LIST(int) slot;",
    ],
)
def test_a_type_name_is_defined_once(tmp_path, twin):
    found = check(tmp_path, {"x/a.c": "typedef struct slot slot;\nstruct slot { int a; };", "x/b.h": twin})
    assert found == (1, "the type slot is defined in src/x/a.c and src/x/b.h\n")
