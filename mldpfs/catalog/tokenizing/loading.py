"""Builds the encoders from a tokenizer of transformers."""

import os
from typing import Any

from mldpfs.catalog.tokenizing.chat_template import ChatTemplate
from mldpfs.errors import InvalidArgument, MissingDependency, NotFound

try:
    from transformers import AutoTokenizer

    from mldpfs.catalog.tokenizing.encoders import Backend, ChatEncoder, TextEncoder
except ImportError as error:
    raise MissingDependency(
        f"tokenizing needs the 'tokenize' extra ({error}): run pip install '.[tokenize]' in a clone of mldpfs"
    ) from error


def load_tokenizer(tokenizer: Any) -> Any:
    """Return the tokenizer with this Hugging Face name or in this directory, or `tokenizer` if it is loaded already."""
    if isinstance(tokenizer, str | os.PathLike):
        try:
            tokenizer = AutoTokenizer.from_pretrained(os.fspath(tokenizer), trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise NotFound(f"cannot load the tokenizer {os.fspath(tokenizer)!r}: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InvalidArgument(
            f"`tokenizer` must be a name, a directory or a fast tokenizer of transformers, "
            f"got {type(tokenizer).__name__}"
        )
    return tokenizer


def create_text_encoder(tokenizer: Any, column: str) -> TextEncoder:
    return TextEncoder(_copy_backend(tokenizer, chat=False), column)


def create_chat_encoder(
    tokenizer: Any, template_source: str | None, column: str, tools_column: str | None, key: str | None
) -> ChatEncoder:
    template = _create_chat_template(tokenizer, template_source)
    return ChatEncoder(_copy_backend(tokenizer, chat=True), template, column, tools_column, key)


def _copy_backend(tokenizer: Any, chat: bool) -> Backend:
    return Backend(tokenizer.backend_tokenizer.to_str(), tokenizer.split_special_tokens, chat)


def _create_chat_template(tokenizer: Any, source: str | None) -> ChatTemplate:
    """Return the template with the Jinja text `source`, or else the tokenizer's own."""
    if not (source or tokenizer.chat_template):
        raise InvalidArgument(
            f"the tokenizer {tokenizer.name_or_path!r} has no chat template: pass `chat_template` (--chat-template)"
        )
    return ChatTemplate(
        tokenizer.get_chat_template(source),
        tokenizer.get_chat_template(source, tools=[]),
        dict(tokenizer.special_tokens_map),
        tuple(sorted(tokenizer.get_added_vocab())),
    )
