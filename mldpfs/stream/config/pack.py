"""The options of sequence packing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from mldpfs.errors import InvalidArgument, format_values
from mldpfs.stream.config.validation import check_integer

MAX_SEQUENCE_LENGTH = 1 << 24

_CHOICES = {
    "strategy": ("concatenate", "best_fit"),
    "overlong": ("split", "truncate", "raise"),
    "layout": ("default", "transformers"),
}


@dataclass(frozen=True)
class Pack:
    """Sequence packing: yield the documents of a list column as sequences of one length.

    Args:
        column: The column of token lists, or a list of aligned columns of which it is the first.
        length: The number of tokens in a sequence.
        eos: A token to append to each document.
        pad: The value that fills the rest of a sequence, or `{column: value}`, with 0 for the other columns.
        dtype: The NumPy type of the integer columns in a batch. The default is their stored type.
        strategy: `"concatenate"` cuts the concatenated documents. `"best_fit"` cuts no document that fits, and pads.
        overlong: For a document longer than `length`: `"split"`, `"truncate"` or `"raise"`.
        layout: `"transformers"` yields the keyword arguments of a causal language model of that library.

    Raises:
        InvalidArgument: An argument has the wrong type or is out of range.
    """

    column: str | Sequence[str]
    length: int
    eos: int | None = None
    pad: int | Mapping[str, float] = 0
    dtype: DTypeLike | None = None
    strategy: Literal["concatenate", "best_fit"] = "concatenate"
    overlong: Literal["split", "truncate", "raise"] = "split"
    layout: Literal["default", "transformers"] = "default"

    def __post_init__(self) -> None:
        if not (isinstance(self.column, Sequence) and self.column and all(isinstance(n, str) for n in self.columns)):
            raise InvalidArgument(f"Pack: column must be a name or a list of names, got {self.column!r}")
        check_integer("Pack: length", self.length, maximum=MAX_SEQUENCE_LENGTH, optional=False)
        check_integer("Pack: eos", self.eos, minimum=-(1 << 62))
        self._check_pad()
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InvalidArgument(f"Pack: {name} must be one of {format_values(choices)}, got {value!r}")
        self._check_dtype()

    @property
    def columns(self) -> list[str]:
        """The aligned columns. The first holds the tokens."""
        return [self.column] if isinstance(self.column, str) else list(self.column)

    def _check_pad(self) -> None:
        if not isinstance(self.pad, Mapping):
            check_integer("Pack: pad", self.pad, minimum=-(1 << 62), optional=False)
            return
        for name, value in self.pad.items():
            if name not in self.columns:
                raise InvalidArgument(f"Pack: pad names {name!r}, but the columns are {format_values(self.columns)}")
            if not isinstance(value, Real):
                raise InvalidArgument(f"Pack: pad must give a number for the column {name!r}, got {value!r}")

    def _check_dtype(self) -> None:
        if self.dtype is None:
            return
        message = f"Pack: dtype must be a NumPy integer type, such as 'int64', got {self.dtype!r}"
        try:
            dtype = np.dtype(self.dtype)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(message) from error
        if dtype.kind not in "iu" or not dtype.isnative:
            raise InvalidArgument(message)
        if self.layout == "transformers" and dtype != np.int64:
            raise InvalidArgument(f"Pack: layout='transformers' yields int64: omit dtype={self.dtype!r}")
