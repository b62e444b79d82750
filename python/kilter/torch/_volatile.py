"""Recognises values in records that describe the process or the moment, and so differ for no fault.

Whatever is cut out of a text is known by its form alone, so that every worker cuts the same. What depends on
this process only has a whole field left out, and the job does not compare a field that one side lacks.
"""

import datetime
import os
import re
import socket
import tempfile
import time

import numpy as np

from .._library import Array

_DAY_S = 86400
_ADDRESS_RANGE = 1 << 36
_CHANGING_PARTS = re.compile(
    r"""[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12} | \b0x[0-9a-f]{8,}  # a UUID, or an address
    | \d\d:\d\d:\d\d([.,]\d+)?                                        # a time of day
    | (?<![\w/])(/var)?/tmp/\S* | \btmp\w{8}\b                        # a temporary file
    | (?<![^\s"'=(])(~|\.\.?|\w+:/)?/\S*/                             # the folders of a full path or a URL
    | (?<!\S)\S*/(?=[^\s/]+\.\w{1,8}(?!\S))                           # the folders before a file's name
    """,
    re.VERBOSE | re.IGNORECASE,
)
_RANDOM_NAME = re.compile(r"[0-9a-f]{8,}")


def stable_part(text: str) -> str:
    return _CHANGING_PARTS.sub("", text)


def are_volatile_numbers(values: Array) -> bool:
    """Whether all are times of the last month, in any usual unit, or addresses in this process."""
    now = time.time()
    ranges = [((now - 31 * _DAY_S) * unit, (now + _DAY_S) * unit) for unit in (1, 1e3, 1e6, 1e9)]
    ranges.append((max(id(values) - _ADDRESS_RANGE, _ADDRESS_RANGE), id(values) + _ADDRESS_RANGE))
    return any(((low <= values) & (values <= high)).all() for low, high in ranges)


def _marks_of_this_process() -> re.Pattern[str]:
    days = [datetime.date.today() + datetime.timedelta(offset) for offset in (-1, 0, 1)]
    forms = (r"%Y\D?%m\D?%d", r"%d\D%m\D(20)?%y", r"%m\D%d\D(20)?%y", "%b [ 0]?%-d", "%d %b")
    host = re.escape(socket.gethostname().partition(".")[0])
    marks = [
        rf"(?<!\d){os.getpid()}(?!\d)",
        rf"(?<![a-z]){host}(?![a-z])",
        re.escape(tempfile.gettempdir() + "/"),
    ]
    return re.compile("|".join([*marks, *(day.strftime(form) for day in days for form in forms)]))


def are_volatile_texts(texts: list[str]) -> bool:
    """Whether each holds this host, this process's id, the date or the time, or each a random name."""
    marks = _marks_of_this_process()

    def is_marked(text: str) -> bool:
        numbers = (np.array([float(digits)]) for digits in re.findall(r"\d{10,19}", text))
        return bool(marks.search(text)) or any(map(are_volatile_numbers, numbers))

    names = [_RANDOM_NAME.findall(stable_part(text)) for text in texts]
    is_random = all(names) and not all(name.isdecimal() for each in names for name in each)
    return is_random or all(map(is_marked, texts))
