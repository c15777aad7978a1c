"""Defines the element types of tensors."""

from __future__ import annotations

import enum
import math
from typing import Any

import numpy as np


class DType(enum.Enum):
    bool = "bool"
    int8 = "int8"
    uint8 = "uint8"
    uint16 = "uint16"
    int32 = "int32"
    uint32 = "uint32"
    int64 = "int64"
    float32 = "float32"
    float64 = "float64"

    def __init__(self, name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(name)
        self.itemsize = self.numpy.itemsize
        self.is_float = self.numpy.kind == "f"
        self.is_integer = self.numpy.kind in "iu"
        self.is_signed = self.numpy.kind in "if"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    @property
    def lowest(self) -> float:
        return -math.inf if self.is_float else self.is_integer and int(np.iinfo(self.numpy).min)

    @property
    def highest(self) -> float:
        if self.is_float:
            return math.inf
        return int(np.iinfo(self.numpy).max) if self.is_integer else True

    def round(self, number: float) -> float:
        """Returns the Python number that an element holds after `number` is stored in it."""
        with np.errstate(all="ignore"):
            stored: float = np.asarray(number).astype(self.numpy).item()
        return stored
