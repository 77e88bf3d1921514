"""Searches the names in a store, and sets the descriptions and tags that a search matches."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import Conflict, Corrupt, InvalidArgument, UnsupportedFormat
from mldpfs.runtime.pools import map_all
from mldpfs.spec.manifest import Manifest
from mldpfs.spec.refs import Ref
from mldpfs.table.storage.table import Table
from mldpfs.versions.access.resolved_version import load_table
from mldpfs.versions.commit.publisher import Publisher
from mldpfs.versions.log.history import History, VersionRecord
from mldpfs.versions.log.store_histories import make_version_ref

log = logging.getLogger("mldpfs")

Card = dict[str, Any]

MAX_DESCRIPTION_LENGTH = 10_000
MAX_TAGS = 100
_TAG_PATTERN = re.compile(r"[^\s,]{1,64}")
MAX_SEARCH_WORDS = 50
_FIELD_WEIGHTS = {"name": 8, "tags": 4, "columns": 2, "description": 1}  # a whole match counts double


def make_card(ref: Ref, record: VersionRecord, manifest: Manifest) -> Card:
    """Return the searchable summary of a version. Its keys are part of the REST API."""
    return {
        "ref": str(ref),
        "name": ref.full_name,
        "version": str(record.version),
        "role": record.role,
        "kind": manifest.kind,
        "rows": record.entry["rows"],
        "size": manifest.size,
        "time": record.entry["time"],
        "author": record.entry["author"],
        "description": manifest.meta.get("description", ""),
        "tags": manifest.meta.get("tags", []),
        "columns": manifest.schema.names,
    }


def read_cards(objects: ObjectReader, histories: Mapping[str, History]) -> list[Card]:
    """Return a card for the newest version of each name, skipping corrupt and unsupported versions."""

    def read_card(name: str) -> Card | None:
        if (record := histories[name].get_newest()) is None:
            return None
        try:
            return make_card(
                make_version_ref(name, record, objects.store.url), record, load_table(objects, record).manifest
            )
        except (Corrupt, UnsupportedFormat) as error:  # one unreadable name must not fail the search
            log.warning("%s is left out of the search: %s", name, error)
            return None

    return [card for card in map_all("objects", read_card, histories) if card]


def rank_cards(all_cards: Iterable[Card], text: str) -> list[Card]:
    """Return the cards that match `text`, best first, each with the matching fields under `matched`."""
    words = text.casefold().split()
    if len(words) > MAX_SEARCH_WORDS:
        raise InvalidArgument(f"a search has at most {MAX_SEARCH_WORDS} words, got {len(words)}")
    scored = []
    for card in all_cards:
        matches = [_score_word(card, word) for word in words]
        if all(matches):
            matched = [field for field in _FIELD_WEIGHTS if any(field in match for match in matches)]
            scored.append((-sum(max(match.values()) for match in matches), card["name"], card | {"matched": matched}))
    return [card for *_, card in sorted(scored, key=lambda entry: entry[:2])]


def _score_word(card: Card, word: str) -> dict[str, int]:
    """Return the score of `word` for each field of `card` that contains it."""
    values = {field: [card[field]] if isinstance(card[field], str) else card[field] for field in _FIELD_WEIGHTS}
    folded = {field: [value.casefold() for value in values[field]] for field in _FIELD_WEIGHTS}
    prefix, colon, exact = word.partition(":")
    if colon and prefix in ("tag", "column"):
        return {f"{prefix}s": _FIELD_WEIGHTS[f"{prefix}s"]} if exact in folded[f"{prefix}s"] else {}
    return {
        field: 2 * weight if word in folded[field] else weight
        for field, weight in _FIELD_WEIGHTS.items()
        if any(word in value for value in folded[field])
    }


def commit_description(publisher: Publisher, description: str | None, tags: Iterable[str], untag: Iterable[str]) -> Ref:
    """Publish a patch version with `description` (unless it is None), `tags` added and `untag` removed."""
    added, removed = ({names} if isinstance(names, str) else set(names) for names in (tags, untag))
    if invalid_tags := [tag for tag in added if not _TAG_PATTERN.fullmatch(tag)]:
        raise InvalidArgument(f"a tag must have 1 to 64 characters and no space or comma, got {invalid_tags[0]!r}")
    if (length := len(description or "")) > MAX_DESCRIPTION_LENGTH:
        raise InvalidArgument(f"`description` must have at most {MAX_DESCRIPTION_LENGTH:,} characters, got {length:,}")
    newest = publisher.history.resolve(publisher.ref)

    def build_manifest(base: Table | None) -> Manifest:
        if base is None or (newest.pins and base is not publisher.base):
            raise Conflict(f"{publisher.ref} was replaced during this call, and nothing was published: run again")
        meta = dict(base.manifest.meta)
        meta["description"] = meta.get("description") if description is None else description.strip()
        meta["tags"] = sorted({*meta.get("tags", ()), *added} - removed)
        if len(meta["tags"]) > MAX_TAGS:
            raise InvalidArgument(f"a dataset has at most {MAX_TAGS} tags, got {len(meta['tags'])}")
        for field in ("description", "tags"):
            if not meta[field]:
                del meta[field]
        return replace(base.manifest, meta=meta)

    return publisher.commit(build_manifest, pins=newest.pins)
