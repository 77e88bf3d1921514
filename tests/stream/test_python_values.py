"""With `as_python`, chat messages reach a transform and `map` as the lists of dicts that were imported."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mldpfs

QUESTION = {"role": "user", "content": "Weather?"}
PLAIN = [[QUESTION, {"role": "assistant", "content": None}], [QUESTION], []]
TOOL_CALLS = [
    [QUESTION, {"role": "assistant", "tool_calls": [{"function": {"name": "look_up", "arguments": arguments}}]}]
    for arguments in ({"city": "Oslo", "unit": None}, {"days": 3, "step": 0.5}, {})
]


@pytest.mark.parametrize("conversations", [PLAIN, TOOL_CALLS], ids=["plain", "tool calls"])
@pytest.mark.parametrize("source", ["python", "jsonl", "parquet", "exported parquet"])
def test_messages_are_unchanged(tmp_path, source, conversations):
    rows = [{"messages": messages} for messages in conversations]
    path = tmp_path / f"chats.{source.split()[-1]}"
    if source == "python":
        mldpfs.write(rows, "chats")
    else:
        if source == "jsonl":
            path.write_text("\n".join(map(json.dumps, rows)))
        elif source == "parquet":  # its structs have the keys of all objects
            pq.write_table(pa.Table.from_pylist(rows), path)
            conversations = pq.read_table(path)["messages"].to_pylist()
        else:
            mldpfs.export(mldpfs.write(rows, "original"), str(path))
        mldpfs.import_data(str(path), "chats")

    def encode_messages(batch):
        return {"encoded": [json.dumps(messages) for messages in batch["messages"]]}

    expected = list(map(json.dumps, conversations))
    [batch] = mldpfs.Stream("chats", batch_size=3, as_python=["messages"], transform=encode_messages)
    assert batch["encoded"] == expected
    assert [row["messages"] for row in mldpfs.Stream("chats", batch_size=None, as_python=["messages"])] == conversations
    ref = mldpfs.open("chats").map(encode_messages, "chats:encoded", as_python=["messages"])
    assert mldpfs.open(ref).to_arrow()["encoded"].to_pylist() == expected


def test_numbers_become_a_list_with_none_for_nulls():
    mldpfs.write({"number": [1, None], "size": [1, 2], "text": ["a", "b"]}, "rows")
    [batch] = mldpfs.Stream("rows", batch_size=2, as_python=["number", "size", "text"])
    assert batch == {"number": [1, None], "size": [1, 2], "text": ["a", "b"]}
    with pytest.raises(mldpfs.InvalidArgument, match="`as_python` must be a list of names"):
        mldpfs.Stream("rows", as_python=["missing"])


def test_tensorflow_gets_json_text_or_the_result_of_a_transform():
    pytest.importorskip("tensorflow")
    from mldpfs.loaders.tensorflow import make_dataset

    mldpfs.write([{"messages": messages} for messages in PLAIN], "chats")
    options = {"batch_size": 3, "as_python": ["messages"]}
    [batch] = make_dataset("chats", **options)
    assert list(map(json.loads, batch["messages"].numpy())) == PLAIN
    [batch] = make_dataset("chats", transform=lambda batch: {"role": [batch["messages"][0][1]["role"]] * 3}, **options)
    assert batch["role"].numpy().tolist() == [b"assistant"] * 3
