"""Servers give the same bits on every instruction set."""

import json
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from jobs import KILTER, ROOT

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


def test_this_cpus_kernels_give_the_portable_bits(portable):
    has_avx2 = "avx2" in Path("/proc/cpuinfo").read_text().split()
    best = "neon" if platform.machine() == "aarch64" else "avx2" if has_avx2 else "portable"
    assert digests(NATIVE) == (best, portable)


def build_for_arm(program):
    """With the options of the real build, since a fused multiply-add is what would change the bits."""
    entries = json.loads((KILTER.parent / "compile_commands.json").read_text())
    [command] = [entry["command"] for entry in entries if entry["file"].endswith("kernels/neon.c")]
    options = [
        word for word in shlex.split(command) if word[:2] in ("-O", "-f", "-W", "-D") and "sanit" not in word
    ]
    includes = ["-Iinclude", "-Isrc", "-Itests", "-idirafter", "/usr/include"]
    sources = ["tests/programs/kernel_bits.c", "src/params/optimizer_step.c", "src/job/optimizer_settings.c"]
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
