"""Translation of the Python keywords in a message to command-line flags.

The library names an option as a Python keyword in backticks, such as `skip_lines=3`, `append=True` or `sort_by=`. The
command line prints those as --skip-lines 3, --append and --sort-by.
"""

import ast
import re
import shlex

import click

_KEYWORD_PATTERN = re.compile(r"`([a-z_]+)=([^`]*)`")


def translate_keywords(message: str, context: click.Context) -> str:
    """Return `message` with each keyword replaced by its flag. A keyword that has no flag is unchanged.

    The running command's options take precedence. The others are used because a remedy may refer to another command.
    """
    root = context.find_root()
    assert isinstance(root.command, click.Group)
    commands = sorted(root.command.commands.values(), key=lambda command: command.name == root.invoked_subcommand)
    options = {param.name: param for command in commands for param in command.params if isinstance(param, click.Option)}

    def replace_keyword(match: re.Match[str]) -> str:
        keyword, value_text = match.groups()
        return _format_option(options[keyword], value_text) if keyword in options else match[0]

    return _KEYWORD_PATTERN.sub(replace_keyword, message)


def _format_option(option: click.Option, value_text: str) -> str:
    """Return the arguments that give `option` the value of the Python expression `value_text`."""
    flag = next(name for name in option.opts if name.startswith("--"))
    if option.is_flag:
        if value_text != "False":
            return flag
        return option.secondary_opts[0] if option.secondary_opts else f"no {flag}"
    try:
        value = ast.literal_eval(value_text)
    except (SyntaxError, ValueError):  # empty, or a placeholder such as N
        return f"{flag} {value_text}".rstrip()
    if isinstance(value, dict):
        items = [f"{key}={_format_literal(item)}" for key, item in value.items()]
    elif isinstance(value, list | tuple):
        items = [_format_literal(item) for item in value]
    else:
        items = [_format_literal(value)]
    arguments = items if option.multiple else [",".join(items)]
    return " ".join(f"{flag} {shlex.quote(argument)}" for argument in arguments) or flag


def _format_literal(value: object) -> str:
    return "..." if value is Ellipsis else str(value)
