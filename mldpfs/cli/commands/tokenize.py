"""The command that tokenizes a column."""

from typing import IO, Any

import click

from mldpfs.cli.options import message_option, single_writer_option, split_option, where_option, with_settings
from mldpfs.cli.output import print_line


@click.command("tokenize")
@click.argument("ref")
@click.argument("into", metavar="NAME:PART")
@click.option("--tokenizer", metavar="NAME", required=True, help="A Hugging Face name, or a directory.")
@click.option("--column", metavar="COL", help="The input column [text, or with --chat, messages].")
@click.option("--chat", is_flag=True, help="Render conversations, and add labels for the assistant's tokens.")
@click.option("--chat-template", type=click.File(encoding="utf-8-sig"), help="A Jinja file [the tokenizer's template].")
@click.option("--tools-column", metavar="COL", help="The tool definitions of each conversation [tools].")
@click.option("--upsert", is_flag=True, help="Keep the tokens of the rows that are not selected.")
@click.option("--batch-size", metavar="N", type=int, default=1024, help="Rows in each call of the tokenizer [1024].")
@click.option("--num-workers", metavar="N", type=int, default=0, help="Worker processes [0: threads in this process].")
@where_option
@split_option
@message_option
@single_writer_option
@with_settings
def tokenize(chat_template: IO[str] | None, settings: dict[str, Any], **options: Any) -> None:
    """Publish the token ids of a column as an annotation. A rerun after a failure resumes."""
    from mldpfs.api.tokenize import tokenize_column

    template_source = chat_template.read() if chat_template else None
    print_line(tokenize_column(chat_template=template_source, progress=True, **options, **settings))


COMMANDS = [tokenize]
