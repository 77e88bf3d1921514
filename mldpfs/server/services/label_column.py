"""Choosing the label column of a version. Captions, the balance and code snippets all use this choice."""

import re

import pyarrow as pa

from mldpfs.arrow.types import get_decoded_type, is_text
from mldpfs.spec.manifest import Manifest

_LABEL_WORDS = ("label", "labels", "class", "target", "category")  # in order of preference
_VALUE_SUFFIXES = ("name", "text", "id", "idx", "index")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def rank_label_name(name: str) -> tuple[int, int] | None:
    """Return a sort key, lowest for the likeliest label, or None if `name` does not name a label.

    `label` ranks before `class_id`, and that before `fine_label`. `labeler` and `label_source` are not labels.
    """
    words = [word.lower() for word in _WORD.findall(name)]
    has_suffix = len(words) > 1 and words[-1] in _VALUE_SUFFIXES
    stem = words[:-1] if has_suffix else words
    if not stem or stem[-1] not in _LABEL_WORDS:
        return None
    return 2 if len(stem) > 1 else int(has_suffix), _LABEL_WORDS.index(stem[-1])


def choose_label_column(manifest: Manifest) -> str | None:
    """Return the best-ranked text, integer or boolean column other than the key, or None."""
    ranks = {}
    for field in manifest.schema:
        data_type = get_decoded_type(field.type)
        holds_classes = is_text(data_type) or pa.types.is_integer(data_type) or pa.types.is_boolean(data_type)
        if holds_classes and field.name != manifest.key and (rank := rank_label_name(field.name)):
            ranks[field.name] = rank
    return min(ranks, key=ranks.__getitem__, default=None)
