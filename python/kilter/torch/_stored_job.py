"""What a job's folder says of the job, for decisions that a worker makes before it joins."""

import json
import re
from typing import Any

from .._bucket import path_of
from .._library import StrPath


def _read(folder: StrPath, name: str) -> dict[str, Any]:
    """It is empty if the file is missing or damaged. The library reports damage that matters."""
    try:
        content = json.loads((path_of(folder) / name).read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def stored_spec(folder: StrPath | None) -> dict[str, Any]:
    return {} if folder is None else _read(folder, "spec.json")


def has_result(folder: StrPath) -> bool:
    return bool(_read(folder, "result.json"))


def steps_taken(folder: StrPath) -> int:
    """How far the job is known to have got. Its status lacks that until a new master has restored it."""
    saved = (re.search(r"-step(\d+)$", path.name) for path in path_of(folder).glob("checkpoints/*"))
    return max([int(_read(folder, "status.json").get("step", 0)), *(int(each[1]) for each in saved if each)])
