"""Messages name options as Python keywords, and the command line prints them as flags."""

import logging

import click
import pytest
from click.testing import CliRunner

from mldpfs.cli import main
from mldpfs.cli.flag_names import translate_keywords
from mldpfs.errors import InvalidArgument


@pytest.mark.parametrize(
    ("keyword", "expected"),
    [
        ("`sort_by=`", "--sort-by"),
        ("`skip_lines=3`", "--skip-lines 3"),
        ("`skip_lines=N`", "--skip-lines N"),
        ('`format="jsonl"`', "--format jsonl"),
        ("`append=True`", "--append"),
        ("`append=`", "--append"),
        ("`header=False`", "--no-header"),
        ("`all_versions=True`", "--all"),
        ('`names=["a", "b", ...]`', "--names a,b,..."),
        ('`nulls=["NA", "n a"]`', "--null NA --null 'n a'"),
        ('`types={"zip": "string"}`', "--type zip=string"),
        ("`quote='\"'`", "--quote '\"'"),
        ("`fill_null=0`", "`fill_null=0`"),
        ("key=id and `key`", "key=id and `key`"),
    ],
)
def test_keyword_is_translated_to_flag(keyword, expected):
    assert translate_keywords(f"pass {keyword}.", click.Context(main)) == f"pass {expected}."


def test_errors_and_warnings_are_translated(monkeypatch):
    @click.command()
    @click.option("--column", "key")
    def fail(key):
        logging.getLogger("mldpfs").warning("see `include_hidden=True`")
        raise InvalidArgument("pass `key='id'`")

    monkeypatch.setattr(main, "commands", {"fail": fail, **main.commands})
    assert CliRunner().invoke(main, ["fail"]).stderr == "Warning: see --include-hidden\nError: pass --column id\n"
