"""Gives all of a job's Python workers one hash seed, so that a set of strings has one order in all of them.

Kilter's launchers set PYTHONHASHSEED. A script that was started without it can get it only by starting the
interpreter again, which repeats whatever has run so far. A script that joins a job or keeps a folder must
bear that anyway, so it is restarted as soon as it is known to be one. Where that is impossible, a fingerprint
of the seed has the job refuse a worker whose sets would come out in another order.
"""

import ast
import contextlib
import os
import re
import stat
import sys
from pathlib import Path
from types import FrameType

from . import _script
from ._local import is_supervised

_VARIABLE = "PYTHONHASHSEED"
_FORKED_WITHOUT_EXEC = 0x40  # The kernel's PF_FORKNOEXEC, among the flags in /proc/self/stat.
_READS_INPUT = re.compile(r"stdin|\b(fileinput|getpass)\b|\binput\(|\b(fdopen|open|read)\(0\b")


def restart_if_training() -> None:
    """For `import kilter`: restarts a script that is a worker, or whose source shows that it trains."""
    if _is_seed_fixed() or not (frames := _script_frames()):
        return
    statements = _script.own_statements(frames)
    calls = [node for node in _script.walk(statements) if _script.called_name(node) in ("Job", "Client")]
    keywords = {each.arg for call in calls if isinstance(call, ast.Call) for each in call.keywords}
    if is_supervised() or keywords & {"out", None} or (calls and _script.uses_hash_order(statements)):
        _restart(frames)


def restart_for_lasting_job() -> None:
    """For a client whose job other processes may join or resume."""
    if not _is_seed_fixed() and (frames := _script_frames()):
        _restart(frames)


def seed_fingerprint() -> int | None:
    """A number that stands for the hash seed, or None if the script shows no sign of depending on it."""
    frames = _script.calling_frames()
    piped = [frame.f_code for frame in frames if frame.f_code.co_filename in ("<stdin>", "/dev/stdin")]
    may_depend = any({"set", "frozenset", "hash"}.intersection(code.co_names) for code in piped)
    if may_depend or _script.uses_hash_order(_script.own_statements(frames)):
        return hash("kilter") % (1 << 48)
    return None


def _initial_environment() -> dict[str, str]:
    """The variables that the interpreter started with. What the script has set since did not seed it."""
    with contextlib.suppress(OSError):  # An interpreter with capabilities may not read them.
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")[:-1]
        if all(entry.find("=") > 0 for entry in entries):  # setproctitle writes over them.
            return dict(entry.split("=", 1) for entry in entries)
    return dict(os.environ)


def _is_seed_fixed() -> bool:
    if not sys.flags.hash_randomization:
        return True
    return not sys.flags.ignore_environment and _initial_environment().get(_VARIABLE, "").isdecimal()


def _script_frames() -> list[FrameType]:
    """The stack, if a script is running. It is empty in a notebook, a test runner, a debugger or a thread."""
    frames = _script.calling_frames()
    if not frames or sys.flags.inspect or sys.gettrace() or sys.getprofile():
        return []
    path = str(frames[-1].f_globals.get("__file__", "<"))
    if frames[-1].f_globals.get("__name__") != "__main__" or path.startswith(("<", "/dev/", "/proc/")):
        return []
    is_importing = all(frame.f_code.co_name == "<module>" for frame in frames)
    may_be_a_tool = _script.is_installed(path) or not path.endswith(".py")
    return frames if os.path.isfile(path) and (is_importing or not may_be_a_tool) else []


def _restart(frames: list[FrameType]) -> None:
    """Replaces this process with one that has a fixed seed. It returns if that would lose something."""
    executed = _executed_statements(frames)
    command, folder = _command_that_reads_the_environment(), _initial_folder(frames[-1], executed)
    if not command or not folder or _has_forked() or _may_have_consumed_input(executed):
        return
    if sys.flags.ignore_environment and command[1:] == sys.orig_argv[1:]:
        return  # No option made this interpreter ignore the seed, so it would restart for ever.
    environment = _initial_environment()
    chosen = environment.get(_VARIABLE, "")
    if sys.flags.ignore_environment:
        environment = {name: value for name, value in environment.items() if not name.startswith("PYTHON")}
    environment[_VARIABLE] = chosen if chosen.isdecimal() else "0"
    os.chdir(folder)
    os.execve(sys.executable, command, environment)


def _executed_statements(frames: list[FrameType]) -> list[ast.stmt]:
    """The user's code that may have run. A module that is still running has got only to its current line."""
    lines = {each.f_code.co_filename: each.f_lineno for each in frames if each.f_code.co_name == "<module>"}
    return [
        statement
        for path in _script.own_files(frames)
        for statement in _script.parse_file(path)
        if statement.lineno <= lines.get(path, statement.lineno)
    ]


def _initial_folder(script: FrameType, executed: list[ast.stmt]) -> str | None:
    """The working directory that the command line is relative to, or None if that is no longer known."""
    if not any(_script.called_name(node) in ("chdir", "fchdir") for node in _script.walk(executed)):
        return os.curdir
    path = str(script.f_globals["__file__"])  # The interpreter put that directory before the script's name.
    names = [word for word in sys.orig_argv[1:] if path.endswith(os.sep + word)]
    return path.removesuffix(names[0]) if names else None


def _has_forked() -> bool:
    """Whether this is a forked copy of the script, or has child processes, which would be started twice."""
    if int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _is_stream(file: str | int) -> bool:
    """Whether what has been read from this path or descriptor would be missing after a restart."""
    try:
        mode = os.stat(file).st_mode
        is_advanced = file == 0 and (os.isatty(0) or (stat.S_ISREG(mode) and os.lseek(0, 0, os.SEEK_CUR) > 0))
    except (OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or is_advanced


def _may_have_consumed_input(executed: list[ast.stmt]) -> bool:
    """A pipe does not tell whether it has been read, so the code that has run and its arguments must."""
    if not any(isinstance(node, ast.Call) for node in _script.walk(executed)):
        return False
    arguments = [word.rpartition("=")[2] for word in sys.orig_argv[1:]]
    if any(_is_stream(0 if word == "-" else word) for word in arguments):
        return True
    return _is_stream(0) and any(_READS_INPUT.search(ast.unparse(each)) for each in executed)


def _command_that_reads_the_environment() -> list[str] | None:
    """This interpreter's command line, with -E and -I replaced by their other effects.

    It is None if the line cannot be rewritten, or asks for a random seed with -R.
    """
    if not sys.executable or not sys.orig_argv or (sys.flags.isolated and sys.version_info < (3, 11)):
        return None  # Python 3.10 has no -P.
    command, words = [sys.executable], iter(sys.orig_argv[1:])
    for word in words:
        option = re.fullmatch(r"-([bBdEIOPqRsStuvx]*)(.*)", word, re.DOTALL)
        if not option or word == "--":
            return [*command, word, *words]
        switches, rest = option.groups()
        if "R" in switches:
            return None
        if kept := switches.replace("E", "").replace("I", "sP") + rest:
            command.append(f"-{kept}")
        if rest.startswith("m"):
            return [*command, *words]
        if rest in ("W", "X", "-check-hash-based-pycs"):
            command.append(next(words))
    return None
