"""Renders a conversation with a chat template, and finds the characters that the assistant generates."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from mldpfs.catalog.tokenizing.conversations import Message, parse_messages, parse_objects
from mldpfs.errors import BadData

CharacterRange = tuple[int, int]

_GENERATION_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_REMEDY = "pass a `chat_template` (--chat-template) that"


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's Jinja templates for conversations without and with tools, and the tokens that they may use."""

    source: str
    tool_use_source: str
    variables: dict[str, Any]  # such as `eos_token`
    added_tokens: tuple[str, ...]

    def render_conversation(self, conversation: Any, tools: Any) -> tuple[str, list[CharacterRange]]:
        """Return the text of `conversation` and the ranges of the assistant's output. Raise BadData if unsure."""
        messages, tools = parse_messages(conversation), (parse_objects(tools, "the tools") or None) if tools else None
        has_markers = bool(_GENERATION_MARKER.search(self.tool_use_source if tools else self.source))
        text, ranges = self._render(messages, tools, return_assistant_tokens_mask=has_markers)
        if not has_markers:
            ranges = [
                self._find_message_range(text, messages, index, tools)
                for index, message in enumerate(messages)
                if message["role"] == "assistant"
            ]
        _check_output(messages, "".join(text[start:stop] for start, stop in ranges))
        return text, [(start, stop) for start, stop in ranges if start < stop]

    def _render(self, messages: list[Message], tools: Any, **options: bool) -> tuple[str, list[CharacterRange]]:
        """Return the text, and the ranges inside generation markers if `options` ask for them."""
        from transformers.utils.chat_template_utils import render_jinja_template

        render: Any = partial(render_jinja_template, **self.variables)
        try:
            source = self.tool_use_source if tools else self.source
            texts, ranges = render([messages], tools=tools, chat_template=source, **options)
        except Exception as error:  # a template may raise any error
            raise BadData(f"the chat template raised {type(error).__name__}: {error}") from error
        return texts[0], ranges[0] if ranges else []

    def _find_message_range(self, text: str, messages: list[Message], index: int, tools: Any) -> CharacterRange:
        """Return the range of `text` from the end of the generation prompt to the end of the message at `index`."""
        prompt, _ = self._render(messages[:index], tools, add_generation_prompt=True)
        completed = text if index == len(messages) - 1 else self._render(messages[: index + 1], tools)[0]
        if text.startswith(prompt) and completed.startswith(prompt):
            # Some templates end the whole conversation with the EOS token.
            for prefix in (completed, completed.removesuffix(self.variables.get("eos_token", ""))):
                if text.startswith(prefix):
                    return len(prompt), len(prefix)
            if length := self._measure_shortened_output(completed[len(prompt) :], text[len(prompt) :]):
                return len(prompt), len(prompt) + length
        raise BadData(
            f"the chat template renders the start of this conversation differently once message {index} or a later one "
            f"is added, so the assistant's tokens cannot be identified: {_REMEDY} marks them with "
            "{% generation %} and {% endgeneration %}"
        )

    def _measure_shortened_output(self, output: str, remaining_text: str) -> int:
        """Return the length of the suffix of `output` that starts `remaining_text` and ends the turn, or 0.

        Templates of reasoning models omit the reasoning at the start of all but the last answer.
        """
        terminator = max(filter(output.rstrip().endswith, self.added_tokens), key=len, default="")
        if not terminator or output.count(terminator) > 1:
            return 0
        content, found, _ = remaining_text.partition(output[output.index(terminator) :])
        return len(content + found) if found and output.endswith(content + found) else 0


def _check_output(messages: list[Message], output: str) -> None:
    """Raise BadData if the template dropped the assistant's output or one of its tool calls."""
    if not output:
        raise BadData(f"the chat template renders no output of the assistant: {_REMEDY} does")
    for message in messages:
        for call in parse_objects(message.get("tool_calls", []), "'tool_calls'"):
            function = call.get("function") or call
            if isinstance(function, dict) and str(name := function.get("name", "")) not in output:
                raise BadData(f"the chat template omits the call of the tool {name!r}: {_REMEDY} renders 'tool_calls'")
