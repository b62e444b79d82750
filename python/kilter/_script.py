"""Reads the source of the running script, to tell what it does without running it."""

import ast
import functools
import inspect
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_IMPORT_MACHINERY = ("importlib._bootstrap", "importlib._bootstrap_external", "_frozen_importlib", "runpy")
_SET_METHODS = ("union", "intersection", "difference", "symmetric_difference")
_IGNORE_ORDER = ("sorted", "len", "min", "max", "any", "all", "set", "frozenset", "print", "isinstance")
_TEST_MEMBERS = (*_SET_METHODS, "update", "issubset", "issuperset", "isdisjoint", "isin")


def calling_frames() -> list[FrameType]:
    """The stack without Kilter and the import machinery, ending with the outermost frame."""
    frames, frame = [], inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] != "kilter" and module not in _IMPORT_MACHINERY:
            frames.append(frame)
        frame = frame.f_back
    return frames


def is_installed(path: str) -> bool:
    is_package = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return is_package or path.startswith(sysconfig.get_path("stdlib") + os.sep)


@functools.cache
def _parse(source: str | bytes) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The interpreter has shown them already.
            return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return []


def parse_file(path: str) -> list[ast.stmt]:
    """A file's statements. There are none if it cannot be read again, as a pipe cannot."""
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK) and not path.startswith("/dev/")
    return _parse(Path(path).read_bytes()) if is_readable else []


def own_files(frames: list[FrameType]) -> set[str]:
    """The user's files that have run or are running: those on the stack, and modules beside the script."""
    running = [(frame.f_code.co_filename, frame.f_code.co_name == "<module>") for frame in frames]
    is_importing = all(is_module for _, is_module in running)
    files = {path for path, _ in running if is_importing or not is_installed(path)}
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "./"
    is_notebook = hasattr(sys.modules.get("__main__"), "_ih")
    if is_installed(script) and not is_notebook:
        return files
    homes = {os.path.dirname(os.path.realpath(script)), *map(os.path.realpath, sys.path[:1]), os.getcwd()}
    for name, module in list(sys.modules.items()):
        path, package = inspect.getattr_static(module, "__file__", None), name.partition(".")[0]
        starts = tuple(os.path.join(home, package + end) for home in homes for end in (os.sep, ".py"))
        if package != "kilter" and isinstance(path, str) and path.startswith(starts) and path.endswith(".py"):
            files.add(path)
    return files


def own_statements(frames: list[FrameType]) -> list[ast.stmt]:
    """All of the user's code that can be found: files, a notebook's cells, and the text after -c."""
    texts = list(getattr(sys.modules.get("__main__"), "_ih", ()))  # IPython keeps its cells here.
    if sys.argv[:1] == ["-c"]:
        texts += sys.orig_argv[-len(sys.argv) :][:1]
    return [each for body in (*map(parse_file, own_files(frames)), *map(_parse, texts)) for each in body]


def walk(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    for statement in statements:
        yield from ast.walk(statement)


def called_name(node: ast.AST | None) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", "") or getattr(function, "id", ""))


def _is_set(node: ast.AST | None, variables: set[str]) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_set(node.left, variables) or _is_set(node.right, variables)
    if isinstance(node, ast.Name | ast.Attribute):
        return ast.unparse(node) in variables
    return isinstance(node, ast.Set | ast.SetComp) or called_name(node) in ("set", "frozenset", *_SET_METHODS)


def _iterated(node: ast.AST) -> list[ast.expr | None]:
    """The expressions that `node` goes through in order, or hands to code that may."""
    if isinstance(node, ast.For | ast.comprehension):
        return [node.iter]
    if isinstance(node, ast.Starred | ast.Return):
        return [node.value]
    if isinstance(node, ast.Call) and called_name(node) not in _TEST_MEMBERS:
        return [*node.args]
    return []


def uses_hash_order(statements: list[ast.stmt]) -> bool:
    """Whether the code calls hash(), or goes through a set without sorting it."""
    variables: set[str] = set()
    for node in walk(statements):
        if isinstance(node, ast.Assign | ast.AnnAssign) and _is_set(node.value, variables):
            variables.update(
                map(ast.unparse, node.targets if isinstance(node, ast.Assign) else [node.target])
            )
    pending: list[ast.AST] = [*statements]
    while pending:
        node = pending.pop()
        if called_name(node) in _IGNORE_ORDER or getattr(node, "name", None) == "__hash__":
            continue
        if called_name(node) == "hash" or any(_is_set(each, variables) for each in _iterated(node)):
            return True
        pending.extend(ast.iter_child_nodes(node))
    return False
