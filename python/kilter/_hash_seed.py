"""Gives all of a job's Python workers one hash seed, so that a set of strings has one order in all of them.

Kilter's launchers set PYTHONHASHSEED. A script that was started without it can get it only by starting the
interpreter again, which repeats whatever has run so far. So that is done only while `import kilter` runs at
the top of a training script, with nothing but imports and definitions before it. In every other case the
process is left alone, and the job's fingerprints refuse a worker whose records came out differently.
"""

import ast
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from ._local import is_supervised

_VARIABLE = "PYTHONHASHSEED"
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORT_MACHINERY = ("importlib._bootstrap", "importlib._bootstrap_external", "_frozen_importlib", "runpy")


def restart_with_fixed_seed() -> None:
    """Replaces this process, unless its seed is chosen already or the script could notice."""
    is_chosen = os.environ.get(_VARIABLE) and not sys.flags.ignore_environment
    if is_chosen or sys.flags.inspect or sys.gettrace() or sys.getprofile():
        return
    frames = _importing_frames()
    command = _command_that_reads_the_environment()
    if not frames or not command:
        return
    try:
        if not _needs_and_allows_restart(frames):
            return
    except (OSError, SyntaxError, ValueError):  # Without the source, nothing is known to be safe.
        return
    environment = dict(os.environ)
    if sys.flags.ignore_environment:
        environment = {name: value for name, value in environment.items() if not name.startswith("PYTHON")}
    chosen = os.environ.get(_VARIABLE, "")
    environment[_VARIABLE] = chosen if chosen.isdecimal() else "0"
    os.execve(sys.executable, command, environment)


def _importing_frames() -> list[FrameType]:
    """The bodies of the modules whose imports have led here, ending with the script's.

    It is empty if any function is on the stack, as in a notebook, a test runner or a debugger.
    """
    frames, frame = [], inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] != "kilter" and module not in _IMPORT_MACHINERY:
            if frame.f_code.co_name != "<module>":
                return []
            frames.append(frame)
        frame = frame.f_back
    script = frames[-1].f_globals if frames else {}
    is_file = not str(script.get("__file__", "<")).startswith(("<", "/dev/", "/proc/"))
    return frames if script.get("__name__") == "__main__" and is_file else []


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


def _needs_and_allows_restart(frames: list[FrameType]) -> bool:
    sources = [(_parse(frame.f_code.co_filename), frame.f_lineno) for frame in frames]
    if not any(_makes_a_lasting_job(node) for tree, _ in sources for node in ast.walk(tree)):
        return False
    executed = [each for tree, line in sources for each in tree.body if each.lineno <= line]
    for path in _finished_local_modules(frames):
        executed += [each for each in _parse(path).body if not _runs_only_as_a_script(each)]
    return all(map(_can_be_repeated, executed))


def _parse(path: str) -> ast.Module:
    if not os.path.isfile(path):
        raise FileNotFoundError(path)  # Reading a named pipe again would block.
    return ast.parse(Path(path).read_bytes(), path)


def _finished_local_modules(frames: list[FrameType]) -> Iterator[str]:
    """The files of the script's own modules. Installed libraries are trusted to do nothing on import."""
    folder = os.path.dirname(os.path.realpath(frames[-1].f_code.co_filename))
    running = {frame.f_globals["__name__"] for frame in frames}
    homes = {os.path.realpath(each) for each in (folder, *sys.path[:1])}
    for name, module in list(sys.modules.items()):
        path, package = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
        if name in running or package in ("kilter", "__mp_main__") or not isinstance(path, str):
            continue
        starts = tuple(os.path.join(home, package + end) for home in homes for end in (os.sep, ".py"))
        if path.startswith(starts) and path.endswith(".py"):
            yield path


def _makes_a_lasting_job(node: ast.AST) -> bool:
    """Whether this calls Job or Client for a job that another process may join or resume."""
    if not isinstance(node, ast.Call):
        return False
    name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    has_folder = any(keyword.arg in ("out", None) for keyword in node.keywords)
    return name in ("Job", "Client") and (has_folder or is_supervised())


def _runs_only_as_a_script(statement: ast.stmt) -> bool:
    is_lone_if = isinstance(statement, ast.If) and not statement.orelse
    return is_lone_if and ast.unparse(statement).startswith("if __name__ == '__main__':")


def _can_be_repeated(statement: ast.stmt) -> bool:
    if isinstance(statement, _DEFINITIONS):
        return True
    is_plain = isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr)
    return is_plain and not any(isinstance(node, ast.Call) for node in ast.walk(statement))
