"""The kernels, and so the built-in models, give the same bits on every instruction set."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from jobs import CONCRETE, KILTER, ROOT, pids, wait_for
from models_support import names, write_table

NATIVE = KILTER.parent / "tests/kernel_bits"
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def digests(*command, wanted=""):
    environment = {**os.environ, "KILTER_ISA": wanted}
    lines = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    isa, *rest = lines.splitlines()
    return isa, rest


@pytest.fixture(scope="module")
def portable():
    isa, lines = digests(NATIVE, wanted="portable")
    assert isa == "portable"
    assert len({line.split()[0] for line in lines}) == len(lines) > 10
    return lines


def instruction_sets():
    """Those of this CPU, the fastest first."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512f"}, "avx2": {"avx2", "fma"}, "neon": {"asimd"}, "portable": set()}
    return [isa for isa, needed in needs.items() if needed <= flags]


def test_this_cpus_kernels_give_the_portable_bits(portable):
    assert digests(NATIVE) == (instruction_sets()[0], portable)
    for isa in instruction_sets():
        assert digests(NATIVE, wanted=isa) == (isa, portable)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng = np.random.default_rng(0)
    numbers = {f"x{i}": rng.normal(size=300).round(3) for i in range(19)}
    path = tmp_path_factory.mktemp("table") / "table.csv"
    item, kind = names("i", rng.integers(0, 30, 300)), names("k", rng.integers(0, 3, 300))
    return write_table(path, **numbers, item=item, kind=kind)


def recipe(table, model):
    label = "x0" if model == "linear" else "kind"
    return [table, "--model", model, "--label", label, "--epochs", 2, "--batch-size", 100, "--slots", 4]


@pytest.mark.parametrize("model", ["linear", "logistic", "fm", "mlp", "deepfm"])
def test_a_model_is_the_same_on_every_instruction_set(spawn, tmp_path, table, model):
    command = [KILTER, "train", *recipe(table, model), "--workers", 1, "--json"]
    jobs = [spawn(*command, "--out", tmp_path / isa, KILTER_ISA=isa) for isa in instruction_sets()]
    assert len({job.result()["model_sha256"] for job in jobs}) == 1


def test_workers_may_differ_in_instruction_set_and_threads(spawn, tmp_path, table, out):
    """The layers are wide enough for threads to share them."""
    job = [*recipe(table, "deepfm"), "--hidden", "512,256"]
    alone = spawn(KILTER, "train", *job, "--workers", 1, "--out", tmp_path / "alone", "--json").result()
    count = 1 + len(instruction_sets())
    flags = ["--workers", 1, "--threads", 2, "--min-workers", count]
    mixed = spawn(KILTER, "train", *job, *flags, "--out", out, "--json")
    wait_for(lambda: pids(out, "worker") or not mixed.running)
    for threads, isa in enumerate(instruction_sets(), 1):
        spawn(KILTER, "worker", *job, "--threads", threads, "--out", out, KILTER_ISA=isa)
    result = mixed.result()
    assert sum(worker["slots"] > 0 for worker in result["workers"]) == count
    assert result["model_sha256"] == alone["model_sha256"]
    assert len(result["builds"]) == 1


def test_an_instruction_set_that_the_cpu_lacks_is_refused(spawn, out):
    lacking = "avx2" if "neon" in instruction_sets() else "neon"
    job = spawn(KILTER, "train", CONCRETE, "--model", "linear", "--out", out, KILTER_ISA=lacking)
    assert job.wait() == 2
    assert f"KILTER_ISA is '{lacking}', but this CPU runs {', '.join(instruction_sets())}:" in job.stderr


def build_for_arm(program):
    """With the options of the real build, since a fused multiply-add is what would change the bits."""
    entries = json.loads((KILTER.parent / "compile_commands.json").read_text())
    [command] = [entry["command"] for entry in entries if entry["file"].endswith("kernels/neon.c")]
    options = [
        word for word in shlex.split(command) if word[:2] in ("-O", "-f", "-W", "-D") and "sanit" not in word
    ]
    includes = ["-Iinclude", "-Isrc", "-Itests", "-idirafter", "/usr/include"]
    sources = ["tests/programs/kernel_bits.c", "src/params/optimizer_step.c", "src/job/optimizer_settings.c"]
    sources += ["src/base/thread_pool.c", "src/base/thread.c", "src/base/rlimits.c", "src/base/error.c"]
    sources += ROOT.glob("src/kernels/*.c")
    linking = ["-static", "-ffunction-sections", "-Wl,--gc-sections", "-lm"]  # drops what needs jansson
    subprocess.run(
        [ARM_COMPILER, *options, *includes, *sources, *linking, "-o", program], cwd=ROOT, check=True
    )


@pytest.mark.slow
def test_arm_gives_this_cpus_bits(portable, tmp_path):
    if not (shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR)):
        pytest.skip("needs a cross compiler and QEMU: run scripts/packages arm")
    build_for_arm(tmp_path / "kernel_bits")
    assert digests(ARM_EMULATOR, tmp_path / "kernel_bits") == ("neon", portable)
    assert digests(ARM_EMULATOR, tmp_path / "kernel_bits", wanted="portable") == ("portable", portable)
