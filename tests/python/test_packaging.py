"""Outside the checkout, the git URL, the wheel, `make install` and the .deb each install and train."""

import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import counting
import pytest
from running import CONCRETE, KILTER, ROOT, model_bytes, run, run_job

LEAST_SQUARES_MSE = 107.197  # of concrete.csv
PYTHON = os.environ.get("PYTHON", "python3")


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """Options of a command that can reach neither the checkout's package nor its build."""
    folder = tmp_path_factory.mktemp("outside")
    kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "KILTER_BIN")}
    kept.pop("PIP_NO_CACHE_DIR", None)
    return {"cwd": folder, "env": kept | {"PIP_CACHE_DIR": str(folder / "cache")}}


@pytest.fixture(scope="module")
def url(outside):
    """Of a repository that holds the working tree. It names a commit, so that pip keeps its wheel."""
    repository = outside["cwd"] / "repository"
    for name in "cmake", "deploy", "include", "packaging", "python", "src":
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=test"]:
        run(*git, *command)
    return f"git+file://{repository}@{run(*git, 'rev-parse', 'HEAD').stdout.strip()}"


@pytest.fixture(scope="module")
def from_git(url, outside):
    venv = outside["cwd"] / "from-git"
    run(PYTHON, "-m", "venv", venv, **outside)
    run(venv / "bin/pip", "install", url, **outside)
    return venv


def trains(kilter, out, **options):
    done = run(kilter, "train", CONCRETE, "--model=linear", "--json", "--out", out, **options)
    return json.loads(done.stdout.splitlines()[-1])["train"]["mse"] < 1.01 * LEAST_SQUARES_MSE


@pytest.mark.xdist_group("pip")
def test_the_git_url(from_git, outside, tmp_path):
    kilter, python = from_git / "bin/kilter", from_git / "bin/python"
    assert trains(kilter, tmp_path / "linear", **outside)
    run(python, counting.__file__, tmp_path / "alone", **outside)
    run_job(tmp_path / "run", "--", python, counting.__file__, "unused", kilter=kilter, **outside)
    assert model_bytes(tmp_path / "alone") == model_bytes(tmp_path / "run")


@pytest.mark.xdist_group("pip")
def test_the_wheel_carries_its_libraries_and_trains_beside_pytorch(from_git, outside, tmp_path):
    (wheel,) = (outside["cwd"] / "cache").rglob("kilter-*-py3-none-manylinux*.whl")
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    inherited = [path for path in sys.path if path.endswith("-packages")] or [sysconfig.get_path("purelib")]
    (packages / "numpy-and-torch.pth").write_text("\n".join(inherited))
    run(venv / "bin/pip", "install", "--no-index", wheel, **outside)

    system = r"lib(c|m|z|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so"  # what manylinux promises
    for name in "kilter", "libkilter.so.1":
        needed = re.findall(r"(\S+) => (\S+)", run("ldd", packages / "kilter/native" / name).stdout)
        assert len(needed) > 8
        assert [each for each, path in needed if str(venv) not in path and not re.match(system, each)] == []
    assert trains(venv / "bin/kilter", tmp_path / "linear", **outside)

    pytest.importorskip("torch", reason="PyTorch is not installed")
    command = ["--", venv / "bin/python", Path(__file__).with_name("real_model.py")]
    assert (
        run_job(tmp_path / "torch", *command, kilter=venv / "bin/kilter", **outside)["test"]["accuracy"] > 0.6
    )


def check_installation(prefix, outside, tmp_path):
    kilter = prefix / "bin/kilter"
    assert trains(kilter, tmp_path / "linear", **outside)

    (description,) = prefix.glob("lib*/**/kilter.pc")
    flags = run("pkg-config", "--cflags", "--libs", description).stdout.split()
    compiler = [
        os.environ.get("CC", "cc"),
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-Wl,-rpath,{description.parents[1]}",
    ]
    run(*compiler, ROOT / "examples/fit_line.c", "-o", tmp_path / "fit_line", *flags, "-lm")
    done = run_job(tmp_path / "line", "--", tmp_path / "fit_line", CONCRETE, kilter=kilter, **outside)
    assert LEAST_SQUARES_MSE <= done["train"]["mse"] < 1.02 * LEAST_SQUARES_MSE

    page = (prefix / "share/man/man1/kilter.1").read_text()
    for command in "train", "run", "status", "data stats":
        section = page.split(f'.SS "kilter {command}"')[1].split(".SS")[0].replace("\\-", "-")
        for flag in re.findall(r"^  (--[\w-]+)", run(kilter, *command.split(), "--help").stdout, re.M):
            assert f".TP\n\\fB{flag}\\fR" in section

    for line, offered in [
        ("tr", "train"),
        ("data st", "stats"),
        ("run --work", "--workers"),
        ("train a.csv --model de", "deepfm"),
        ("train --out tr", ""),
        ("run -- python --wo", ""),
    ]:
        script = f"""source {prefix}/share/bash-completion/completions/kilter
            COMP_WORDS=({kilter} {line}) COMP_CWORD={len(line.split())}
            _kilter {kilter}; echo ${{COMPREPLY[@]}}"""
        assert run("bash", "-c", script).stdout.strip() == offered, line


# Each of these two writes the man page into the build folder, so they take turns.
@pytest.mark.xdist_group("install")
def test_make_install(outside, tmp_path):
    run("cmake", "--install", KILTER.parent, "--prefix", tmp_path / "prefix")
    check_installation(tmp_path / "prefix", outside, tmp_path)


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="a .deb needs Debian's tools")
@pytest.mark.xdist_group("install")
def test_the_deb(outside, tmp_path):
    """dpkg unpacks it under a root of the test's own, after apt has found what it depends on."""
    run("cpack", "--config", KILTER.parent / "CPackConfig.cmake", "-B", tmp_path)
    (deb,) = tmp_path.glob("kilter_*.deb")
    assert "libsqlite3-0" in run("dpkg-deb", "--field", deb, "Depends").stdout
    assert "Inst kilter" in run("apt-get", "install", "--simulate", "--reinstall", deb).stdout
    root = tmp_path / "root"
    (root / "var/lib/dpkg").mkdir(parents=True)
    dpkg = ["dpkg", f"--root={root}", f"--log={tmp_path}/log", "--force-not-root,bad-path"]
    run(*dpkg, "--unpack", deb)
    check_installation(root / "usr", outside, tmp_path)
