"""A generator with a length, for progress bars."""

from collections.abc import Generator
from typing import Any, TypeVar

Item = TypeVar("Item")


class SizedGenerator(Generator[Item, None, None]):
    def __init__(self, items: Generator[Item, None, None], length: int):
        self._items, self._length = items, length

    def __len__(self) -> int:
        return self._length

    def send(self, value: None) -> Item:
        return self._items.send(value)

    def throw(self, *exception: Any) -> Item:
        return self._items.throw(*exception)
