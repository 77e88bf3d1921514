"""Tokenizing a column of text or conversations."""

from typing import Any

import pyarrow as pa
from typing_extensions import Unpack

from mldpfs.api.dataset import Dataset
from mldpfs.arrow.types import get_decoded_type, is_text
from mldpfs.catalog.batch_map import BlockMapper
from mldpfs.catalog.mapping.function_identity import compute_fingerprint
from mldpfs.catalog.mapping.job import MapJob
from mldpfs.catalog.members import apply_default_store
from mldpfs.errors import InvalidArgument
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.commit.publisher import open_publisher
from mldpfs.versions.settings import Settings
from mldpfs.versions.settings_keywords import SettingsKeywords


def tokenize_column(
    ref: RefLike,
    into: RefLike,
    tokenizer: Any,
    *,
    column: str | None = None,
    chat: bool = False,
    chat_template: str | None = None,
    tools_column: str | None = None,
    where: str | None = None,
    split: str | None = None,
    upsert: bool = False,
    batch_size: int = 1024,
    num_workers: int = 0,
    progress: bool = False,
    message: str = "",
    single_writer: bool = False,
    **settings: Unpack[SettingsKeywords],
) -> Ref:
    """Tokenize a column, and publish the token ids as an annotation. A rerun after a failure resumes.

    Args:
        ref: The version to read, such as `corpus` or `corpus@1.2.0`.
        into: The annotation's name, such as `corpus:tokens`. It gets `input_ids`, and with `chat` also `labels`.
        tokenizer: A Hugging Face name, a directory, or a fast tokenizer of transformers.
        column: The input column. By default `text`, or with `chat`, `messages`.
        chat: Render conversations with the chat template. `labels` is -100 except for the assistant's tokens.
        chat_template: Jinja text that replaces the tokenizer's chat template.
        tools_column: The column of each conversation's tool definitions. By default `tools`, if it exists.
        where: A SQL condition on one row, which selects the rows.
        split: A split name, which selects the rows of that split.
        upsert: Keep the earlier results of the rows that are not selected.
        batch_size: The number of rows in each call of the tokenizer.
        num_workers: The number of worker processes. With 0, the tokenizer's threads use all cores in this process.
        progress: Show a progress bar if stderr is a terminal.
        message: A note for the new version's log entry.
        single_writer: Promise that no other process writes this name, on a store without create-only writes.
        **settings: See `SettingsKeywords`.

    Returns:
        The pinned reference of the new version, or of the newest version if nothing changed.

    Raises:
        BadData: A conversation is malformed, or the template does not show which tokens are the assistant's.
        InvalidArgument: The column is missing or has another type, or the options contradict each other.
        MissingDependency: The `tokenize` extra is not installed.
        NotFound: The version or the tokenizer does not exist.
    """
    if not chat and (chat_template or tools_column):
        raise InvalidArgument("`chat_template` and `tools_column` need chat=True (--chat)")
    dataset = Dataset(ResolvedVersion(ref, Settings(**settings)))
    column = column or ("messages" if chat else "text")
    if chat and tools_column is None and "tools" in dataset.schema.names:
        tools_column = "tools"
    columns = [column, tools_column, dataset.key] if chat else [column]  # the key names a row in an error
    view = dataset.select(list(dict.fromkeys(filter(None, columns))), where, split)
    data_type = get_decoded_type(view.schema.field(column).type)
    if not (chat or is_text(data_type) or data_type == pa.null()):
        raise InvalidArgument(
            f"the column {column!r} must hold text, got {data_type}: for conversations, pass chat=True (--chat)"
        )

    from mldpfs.catalog.tokenizing import loading  # transformers is slow to import

    tokenizer = loading.load_tokenizer(tokenizer)
    encoder = (
        loading.create_chat_encoder(tokenizer, chat_template, column, tools_column, dataset.key)
        if chat
        else loading.create_text_encoder(tokenizer, column)
    )
    description = (
        f"mldpfs.tokenize_column(tokenizer={tokenizer.name_or_path!r}, column={column!r}, chat={chat}) "
        f"(configuration {compute_fingerprint(encoder):.12})"
    )
    mapper = BlockMapper(view, encoder, batch_size)
    job = MapJob(dataset.pinned, mapper, description, num_workers, progress=progress, is_thread_safe=True)
    target = apply_default_store(into, dataset.ref)
    with open_publisher(target, dataset.pinned.settings, single_writer, message) as publisher:
        return job.publish_results(publisher, upsert)
