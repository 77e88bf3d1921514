"""Searching a store, and setting descriptions and tags."""

from collections.abc import Iterable

from typing_extensions import Unpack

from mldpfs.catalog.search import Card, commit_description, rank_cards, read_cards
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.log.store_histories import read_histories
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords


def search(text: str = "", **settings: Unpack[SettingsKeywords]) -> list[Card]:
    """Find the names whose name, description, tags or columns contain every word of a text. Case is ignored.

    Args:
        text: The words. `tag:WORD` and `column:WORD` require exactly that tag or column. Empty text matches every name.
        **settings: See `SettingsKeywords`.

    Returns:
        A dict for the newest version of each match, best first, with `ref`, `name`, `version`, `role`, `kind`, `rows`,
        `size`, `time`, `author`, `description`, `tags`, `columns` and the `matched` fields.

    Raises:
        InvalidArgument: `text` has more than 50 words.
    """
    objects = Settings(**settings).open_reader()
    if (served_cards := objects.store.fetch_cards()) is not None:
        return rank_cards(served_cards, text)
    return rank_cards(read_cards(objects, read_histories(objects.store)), text)


def describe(
    ref: RefLike,
    description: str | None = None,
    tags: Iterable[str] = (),
    *,
    untag: Iterable[str] = (),
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Publish a patch version with a new description or tags, which later versions inherit.

    Args:
        ref: The name to describe.
        description: Up to 10,000 characters. None keeps the current description.
        tags: Tags to add, each of 1 to 64 characters without a space or comma.
        untag: Tags to remove.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        InvalidArgument: The description or a tag is too long, or there are more than 100 tags.
        NotFound: No version matches the reference.
        Conflict: A concurrent writer made a conflicting change. Nothing was published.
    """
    with open_publisher(ref, Settings(**settings), single_writer, "Change the description or tags") as publisher:
        return commit_description(publisher, description, tags, untag)
