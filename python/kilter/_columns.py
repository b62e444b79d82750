"""Turns the columns of pandas, Polars and Arrow tables into kl_values. It imports none of those libraries."""

import reprlib
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from ._errors import UsageError
from ._library import Array, kl_values, text

_SEQUENCES = (list, tuple, set, frozenset, np.ndarray)


def columns_of(table: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(table, Mapping) or (hasattr(table, "iloc") and hasattr(table, "columns")):
        return ((str(name), column) for name, column in table.items())
    if hasattr(table, "get_columns"):
        return ((column.name, column) for column in table.get_columns())
    if hasattr(table, "column_names") and hasattr(table, "columns"):
        # The fields of a struct get dotted names, as they do in a file.
        while hasattr(table, "flatten") and (flat := table.flatten()).column_names != table.column_names:
            table = flat
        return zip(table.column_names, table.columns, strict=True)
    raise UsageError(
        f"pass a table of pandas, Polars or Arrow, or a dict of columns, not a {type(table).__name__}"
    )


def _is_missing(value: Any) -> bool:
    # Only NaN and NaT differ from themselves, and pandas's NA refuses to say.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _spell(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, (bool, np.bool_)):
        return b"true" if value else b"false"
    if isinstance(value, Mapping):
        value = " ".join(f"{index}:{amount}" for index, amount in value.items())
    return str(value).encode(errors="surrogatepass")


def _text_arrays(values: list[bytes]) -> dict[str, Any]:
    return {
        "text": b"".join(values),
        "text_ends": np.fromiter(map(len, values), np.uint64, len(values)).cumsum(),
    }


def _flat_arrays(values: list[Any]) -> dict[str, Any]:
    kinds = set(map(type, values))
    if kinds == {str}:
        return _text_arrays([value.encode(errors="surrogatepass") for value in values])
    if any(issubclass(kind, _SEQUENCES) for kind in kinds):
        raise UsageError("a cell may be a list, but not a list of lists")
    missing = [_is_missing(value) for value in values]
    kinds = {type(value) for value, absent in zip(values, missing, strict=True) if not absent}
    filled = [0 if absent else value for value, absent in zip(values, missing, strict=True)]
    arrays: dict[str, Any] = {"missing": np.array(missing, bool)}
    if all(issubclass(kind, (float, np.floating)) for kind in kinds):
        return arrays | {"reals": np.array(filled, np.float64)}
    whole = bool not in kinds and all(issubclass(kind, (int, np.integer)) for kind in kinds)
    if whole and min(map(int, filled)) >= -(2**63) and max(map(int, filled)) < 2**63:
        return arrays | {"integers": np.array(filled, np.int64)}
    return arrays | _text_arrays([_spell(value) for value in filled])


def _list_arrays(cells: list[Any]) -> dict[str, Any]:
    if not any(issubclass(kind, _SEQUENCES) for kind in set(map(type, cells))):
        return _flat_arrays(cells)
    rows = [
        _as_list(cell.ravel())
        if isinstance(cell, np.ndarray)
        else cell
        if isinstance(cell, _SEQUENCES)
        else [cell]
        for cell in cells
    ]
    ends = np.fromiter(map(len, rows), np.uint64, len(rows)).cumsum()
    return _flat_arrays(list(chain.from_iterable(rows))) | {"row_ends": ends}


def _is_float32(column: Any) -> bool:
    kind = str(getattr(column, "dtype", getattr(column, "type", ""))).lower()
    return kind in ("float32", "float", "float[pyarrow]")


def _as_numbers(column: Any) -> Array | None:
    """Gives the column as an array of numbers, if that is quick and loses nothing."""
    if isinstance(column, np.ma.MaskedArray):
        return None
    if isinstance(getattr(column, "dtype", None), np.dtype):
        array = np.asarray(column)
    else:
        # Polars and Arrow would turn integers into floats to mark a null.
        nulls = getattr(column, "null_count", True)
        kind = str(getattr(column, "dtype", None) or getattr(column, "type", "")).lower()
        whole = kind.startswith(("int", "uint")) and kind[-1].isdigit() and "128" not in kind
        if not (kind.startswith(("float", "double")) or whole) or (nulls() if callable(nulls) else nulls):
            return None
        array = np.asarray(column)
    return array if array.dtype.kind in "iuf" and array.dtype != np.uint64 and array.ndim else None


def _as_list(column: Any) -> list[Any]:
    if isinstance(column, np.ndarray) and column.dtype.kind == "M" and column.dtype != "datetime64[D]":
        column = column.astype("datetime64[us]")  # Nanoseconds would come as bare integers.
    for method in "to_pylist", "to_list", "tolist":
        if hasattr(column, method):
            return list(getattr(column, method)())
    return list(column)


class Column:
    """A column as the library takes it. `values` points into this object's arrays."""

    def __init__(self, name: str, column: Any):
        is_scalar = isinstance(column, (str, bytes, Mapping)) or getattr(column, "ndim", 1) == 0
        if is_scalar or not hasattr(column, "__len__"):
            cell = reprlib.repr(column)
            raise UsageError(f"column '{name}' must be a sequence of the rows' values, such as [{cell}]")
        if hasattr(column, "tocsr"):
            matrix = column.tocsr()
            self.rows: int = matrix.shape[0]
            arrays = {
                "reals": matrix.data.astype(np.float64),
                "indices": matrix.indices.astype(np.uint64),
                "row_ends": matrix.indptr[1:].astype(np.uint64),
            }
        elif (numbers := _as_numbers(column)) is not None:
            self.rows = len(numbers)
            field, dtype = ("reals", "float64") if numbers.dtype.kind == "f" else ("integers", "int64")
            arrays = {field: np.ascontiguousarray(numbers, dtype)}
            if numbers.ndim > 1:
                arrays["row_ends"] = np.full(self.rows, np.prod(numbers.shape[1:]), np.uint64).cumsum()
        else:
            cells = _as_list(column)
            self.rows = len(cells)
            try:
                arrays = _list_arrays(cells)
            except UsageError as error:
                raise UsageError(f"column '{name}': {error}") from None
        self._arrays = arrays
        addresses = {
            field: array if field == "text" else array.ctypes.data for field, array in arrays.items()
        }
        self.values = kl_values(name=text(name), was_float32=_is_float32(column), **addresses)
