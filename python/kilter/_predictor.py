"""A model from `kilter train`, in Python."""

import json
import os
from typing import Any, NoReturn

import numpy as np

from ._columns import Column, columns_of
from ._errors import DataError, UsageError
from ._library import Array, Handle, StrPath, call, kl_values, lib, text


class Predictor:
    """A finished built-in model. Threads may share it, and it releases the GIL while it computes.

    A table is one of pandas, Polars or Arrow, or a dict of columns. Its columns are found by name.
    """

    def __init__(self, job: StrPath):
        self._handle = Handle(lib.kl_predictor_open, lib.kl_predictor_close, text(os.fspath(job)))
        self._description = json.loads(lib.kl_predictor_describe(self._handle))

    def __reduce__(self) -> NoReturn:
        # By the time that it is unpickled, the path may hold another model.
        raise TypeError("a model cannot be pickled or copied; call kilter.load in each process")

    @property
    def inputs(self) -> dict[str, str]:
        """The kind of each column that a table must have."""
        return {column["name"]: column["kind"] for column in self._description["inputs"]}

    @property
    def classes(self) -> list[str]:
        """The classes as they were spelt in training. A regression has none."""
        return list(self._description["classes"])

    def predict(self, table: Any) -> Array:
        """Gives what `kilter predict` prints: a value, the probability of classes[1], or a class."""
        predictions = self._run(table)
        if predictions.shape[1] == 1:
            return predictions[:, 0]
        likeliest: Array = np.array(self.classes, object).take(predictions.argmax(axis=1))
        return likeliest

    def probabilities(self, table: Any) -> Array:
        """Gives the probability of each of `classes`, as [rows, classes]."""
        if not self.classes:
            raise UsageError("this model is a regression, and has no probabilities; call predict")
        predictions = self._run(table)
        return predictions if predictions.shape[1] > 1 else np.hstack([1 - predictions, predictions])

    def embeddings(self, column: str, values: Any) -> Array:
        """Gives the embedding of each of a column's values, as [values, dim]. An unseen value gets NaN."""
        cells = Column(column, values)
        out = np.empty((cells.rows, self._description["dim"]), np.float32)
        call(lib.kl_predictor_embed, self._handle, cells.values, cells.rows, out.ctypes.data)
        return out

    def _run(self, table: Any) -> Array:
        columns = [
            Column(name, column)
            for name, column in columns_of(table)
            if lib.kl_predictor_reads(self._handle, text(name))
        ]
        if not columns:
            raise DataError(f"the table has none of the model's inputs, such as '{next(iter(self.inputs))}'")
        rows = columns[0].rows
        if any(column.rows != rows for column in columns):
            lengths = ", ".join(f"'{column.values.name.decode()}' has {column.rows}" for column in columns)
            raise UsageError(f"the columns differ in length: {lengths}")
        out = np.empty((rows, self._description["outputs"]))
        values = (kl_values * len(columns))(*(column.values for column in columns))
        call(lib.kl_predictor_predict, self._handle, values, len(columns), rows, out.ctypes.data)
        return out


def load(job: StrPath) -> Predictor:
    """Opens the model of a finished `kilter train`. `job` is its folder, or the model file."""
    return Predictor(job)
