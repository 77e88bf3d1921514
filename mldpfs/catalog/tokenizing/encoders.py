"""Encoders of a batch of text or conversations as token ids. They can be pickled, and work per row, not per token."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Encoding, Tokenizer, processors

from mldpfs.arrow.arrays import combine_chunks, get_value_offsets, to_numpy
from mldpfs.catalog.part_storage import pad_with_nulls
from mldpfs.catalog.tokenizing.chat_template import ChatTemplate
from mldpfs.catalog.tokenizing.conversations import read_json_values
from mldpfs.errors import BadData

IGNORED_LABEL = -100  # the default `ignore_index` of PyTorch's cross entropy
_TOKEN_LIST_TYPE = pa.list_(pa.int32())


class Backend:
    """A private Rust tokenizer that neither truncates nor pads. It is pickled as its arguments, which is fast."""

    def __init__(self, serialized: str, split_special_tokens: bool, chat: bool) -> None:
        self._arguments = serialized, split_special_tokens, chat
        self.tokenizer = Tokenizer.from_str(serialized)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = split_special_tokens and not chat
        if chat:  # the template writes the special tokens, and a post-processor may trim the offsets of spaces
            self.tokenizer.post_processor = processors.Sequence([])

    def __reduce__(self) -> tuple[Any, ...]:
        return Backend, self._arguments


@dataclass(frozen=True)
class TextEncoder:
    """Returns `input_ids` for a text column. A null gives a null."""

    backend: Backend
    column: str

    def __call__(self, rows: pa.Table) -> pa.Table:
        texts = combine_chunks(rows[self.column].cast(pa.large_string()))
        encodings = self.backend.tokenizer.encode_batch_fast(texts.drop_null().to_pylist())
        result = pa.table({"input_ids": _collect_token_ids(encodings)})
        return pad_with_nulls(result, np.flatnonzero(to_numpy(texts.is_valid())), len(rows))


@dataclass(frozen=True)
class ChatEncoder:
    """Returns `input_ids` and assistant-only `labels` for a column of conversations. A null gives nulls."""

    backend: Backend
    template: ChatTemplate
    column: str
    tools_column: str | None
    key: str | None

    def __call__(self, rows: pa.Table) -> pa.Table:
        conversations = read_json_values(rows[self.column])
        tools = read_json_values(rows[self.tools_column]) if self.tools_column else [None] * len(rows)
        indices = [index for index, messages in enumerate(conversations) if messages is not None]
        rendered = []
        for index in indices:
            try:
                rendered.append(self.template.render_conversation(conversations[index], tools[index]))
            except BadData as error:
                row = f"{self.key}={rows[self.key][index].as_py()!r}" if self.key else f"{conversations[index]!r:.200}"
                raise BadData(f"cannot tokenize {self.column!r} of the row {row}: {error}") from error
        texts = [text for text, _ in rendered]
        encodings = self.backend.tokenizer.encode_batch(texts, add_special_tokens=False)
        input_ids = _collect_token_ids(encodings)
        token_ids, offsets = to_numpy(input_ids.values), get_value_offsets(input_ids).tolist()
        labels = np.full_like(token_ids, IGNORED_LABEL)
        for encoding, offset, (_, character_ranges) in zip(encodings, offsets, rendered):
            for character_range in character_ranges:
                start, stop = _find_token_range(encoding, *character_range)
                labels[offset + start : offset + stop] = token_ids[offset + start : offset + stop]
        result = pa.table({"input_ids": input_ids, "labels": pa.ListArray.from_arrays(input_ids.offsets, labels)})
        return pad_with_nulls(result, np.array(indices, np.int64), len(rows))


def _collect_token_ids(encodings: list[Encoding]) -> pa.Array:
    return pa.array([encoding.ids for encoding in encodings], _TOKEN_LIST_TYPE)


def _find_token_range(encoding: Any, start: int, stop: int) -> tuple[int, int]:
    """Return the range of the tokens that overlap the characters from `start` to `stop`."""
    token_indices = range(len(encoding))
    return (
        bisect_right(token_indices, start, key=lambda index: encoding.token_to_chars(index)[1]),
        bisect_left(token_indices, stop, key=lambda index: encoding.token_to_chars(index)[0]),
    )
