"""An error in a text file names the line, whatever its cause."""

import json

import pytest

from mldpfs.errors import BadData
from tests.formats.helpers import read_table, save_file

COCO = {
    "images": [{"id": 1, "file_name": "a.jpg", "width": 1}, {"id": 2, "file_name": "b.jpg", "width": 300}],
    "annotations": [{"image_id": 1}, {"image_id": 2}],
    "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'title\nn,text\n1,"a\nb"\n\n,\n300,c\n'),
        ("a.jsonl", 'title\n\n{"n":\n1}\n\n\n{"n":\n300}\n'),
        ("a.json", 'title\n[\n{"n":\n1},\n\n\n{"n":\n300}]'),
    ],
    ids=["csv", "jsonl", "array"],
)
def test_conversion_error_names_the_line(tmp_path, name, text):
    with pytest.raises(BadData, match="line 7, row 2: the column 'n'"):
        read_table(save_file(tmp_path, name, text), skip_lines=1, types={"n": "int8"})


@pytest.mark.parametrize(
    ("section", "item", "message"),
    [
        ("images", {"id": 1, "file_name": "c.jpg"}, "same id"),
        ("images", {"id": 3, "file_name": "c.jpg", "width": 10**6}, "the column 'width'"),
        ("annotations", {"image_id": 9}, "not listed"),
        ("annotations", {"image_id": 1, "deep": json.loads("[" * 40 + "]" * 40)}, "nested more than"),
        ("categories", {"id": 1, "name": "cow"}, "two names"),
        ("categories", {"name": "cow"}, "as its id"),
    ],
)
def test_coco_error_names_the_line(tmp_path, section, item, message):
    text = json.dumps(COCO | {section: [*COCO[section], "ITEM"]}, indent=1)
    line_number = text.partition('"ITEM"')[0].count("\n") + 1
    path = save_file(tmp_path, "a.json", text.replace('"ITEM"', json.dumps(item)))
    with pytest.raises(BadData, match=f"line {line_number}[,:].*{message}"):
        read_table(path, types={"width": "int16"})


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "invalid_bytes"), [("utf-8", b"\xe9 "), ("utf-16", b"\x00\xdc")])
def test_undecodable_bytes_after_many_blocks(tmp_path, line_end, encoding, invalid_bytes):
    content = (f"é\ufffd{line_end}" * 100_000).encode(encoding) + invalid_bytes
    with pytest.raises(BadData, match=f"line 100,001: the text is not valid {encoding}"):
        read_table(save_file(tmp_path, "a.csv", content), encoding=encoding)
