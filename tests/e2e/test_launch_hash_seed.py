"""Whatever the launcher starts orders a set of strings as the job's other members do."""

import pytest
from jobs import KILTER, free_port


@pytest.mark.parametrize(("given", "seen"), [("", "0"), ("7", "7"), ("random", "random")])
def test_a_launched_command_gets_the_hash_seed_0_unless_it_has_one(spawn, tmp_path, given, seen):
    flags = "--framework=torch", f"--hosts=127.0.0.1:{free_port()}", f"--termination-log={tmp_path}/log"
    launcher = spawn(KILTER, "launch", *flags, "--", "printenv", "PYTHONHASHSEED", PYTHONHASHSEED=given)
    assert (launcher.wait(), launcher.stdout) == (0, f"{seen}\n")
