"""The public API is typed and documented, and docs/api.md is generated from it."""

import ast
import runpy
from pathlib import Path

import pytest

import mldpfs


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts/generate-api-reference"))


def test_public_parameters_are_typed_and_documented(generator):
    assert generator["list_problems"]() == []


def test_reference_page_is_up_to_date(generator):
    is_current = generator["PAGE_PATH"].read_text(encoding="utf-8") == generator["render_page"]()
    assert is_current, "docs/api.md is stale: run scripts/generate-api-reference"


def test_untyped_and_undocumented_parameters_are_reported(generator):
    [function] = ast.parse('def read(path, **options: Any):\n  """Read.\n\n  Args:\n    path: A path.\n  """').body
    problems = list(generator["find_problems"](function.name, function))
    assert problems == ["takes **options: Any", "does not document the parameter options"]


def test_dataclass_fields_become_the_constructor_signature(generator):
    docstring = '"""Crop.\n\n Args:\n  size: A side.\n """'
    source = f"@dataclass\nclass Crop:\n {docstring}\n size: int\n _: KW_ONLY\n flip: bool = False"
    [node] = ast.parse(source).body
    assert "```text\nCrop(size: int, *, flip: bool = False)\n```" in generator["render_definition"]("", node)
    assert list(generator["find_problems"](node.name, node)) == ["does not document the parameter flip"]


def test_every_exported_name_can_be_imported():
    assert [getattr(mldpfs, name).__name__ for name in mldpfs.__all__] == mldpfs.__all__
