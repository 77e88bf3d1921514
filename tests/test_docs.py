"""Runs the manual's examples, and follows its links.

A page's `python` and `sh` blocks run in order in one empty directory, the former in one namespace. A block after
`<!-- not run -->` needs what a test cannot have, such as a cluster; if it is Python, it must still compile.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import mldpfs
from tests.support.needs import require_fuse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")


def extract_program(page):
    lines = ["import subprocess as _subprocess"]
    for not_run, language, code in BLOCK.findall(page.read_text()):
        if language == "python" and not not_run:
            lines.append(code)
        elif language == "sh" and not not_run:
            lines.append(f"_subprocess.run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)")
    return "\n".join(lines) if len(lines) > 1 else None


def extract_prose(page):
    return BLOCK.sub("", page.read_text())


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", extract_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(extract_program, PAGES)), ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path_factory, tmp_path):
    script = tmp_path_factory.mktemp("script") / "page.py"
    script.write_text(extract_program(page))
    if re.search(r"mldpfs[ .]mount\b", script.read_text()):
        require_fuse()
    try:
        result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    finally:
        for directory in filter(Path.is_mount, tmp_path.iterdir()):
            mldpfs.unmount(directory)
    assert result.returncode == 0, result.stdout + result.stderr


def test_all_python_compiles():
    blocks = [
        (page, code) for page in PAGES for _, language, code in BLOCK.findall(page.read_text()) if language == "python"
    ]
    assert blocks
    for page, code in blocks:
        compile(code, page.name, "exec")


def test_links_resolve():
    links = [(page, *link) for page in PAGES for link in LINK.findall(re.sub(r"`[^`]*`", "", extract_prose(page)))]
    broken = [
        (page.name, path, anchor)
        for page, path, anchor in links
        if not (target := page.parent / path if path else page).exists()
        or (anchor and anchor not in list_anchors(target))
    ]
    assert links
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {ROOT / path for path, _ in LINK.findall(extract_prose(PAGES[0]))}
    assert set(PAGES[1:]) - listed == set()
