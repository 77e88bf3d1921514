"""`tokenize_column` with a byte-level BPE tokenizer that is trained here, checked against transformers."""

import json
import random
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import mldpfs
from mldpfs.cli import main

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

BODY = (
    "{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    "[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}<end>"
)
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<start>{{ m.role }}:BODY{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant:{% endif %}"
)
PLAIN = TEMPLATE.replace("BODY", BODY)
MARKED_BODY = "{% if m.role == 'assistant' %}{% generation %}BODY{% endgeneration %}{% else %}BODY{% endif %}"
MARKED = TEMPLATE.replace("BODY", MARKED_BODY.replace("BODY", BODY))


def make_message(role, content, **arguments):
    calls = {"tool_calls": [{"function": {"name": "look_up", "arguments": arguments}}]} if arguments else {}
    return {"role": role, "content": content, **calls}


DIALOGUE = [make_message(*pair) for pair in zip(["user", "assistant"] * 2, ["a", "b", "c", "d"])]


@pytest.fixture(scope="module")
def tokenizer():
    backend = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    backend.train_from_iterator(["the user and the assistant"] * 5, 300, special_tokens=["<start>", "<end>", "<eos>"])
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=PLAIN)


def tokenize_chats(tokenizer, conversations, **options):
    mldpfs.write([{"id": index, "messages": item} for index, item in enumerate(conversations)], "chats", key="id")
    return mldpfs.open(mldpfs.tokenize_column("chats", "chats:tokens", tokenizer, chat=True, **options)).to_arrow()


def decode_labels(tokenizer, labels):
    return [tokenizer.decode(list(ids)) for has_label, ids in groupby(labels, lambda label: label != -100) if has_label]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_command_matches_the_tokenizer_without_its_truncation(tokenizer, tmp_path, num_workers):
    texts = ["the user " * 20, "", None, "naïve 😀 <end>", " "]
    mldpfs.write({"body": texts}, "corpus")
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.save_pretrained(tmp_path)
    arguments = ["corpus", "corpus:tokens", "--tokenizer", str(tmp_path), "--column", "body", "--batch-size", "2"]
    result = CliRunner().invoke(main, ["tokenize", *arguments, "--num-workers", str(num_workers)])
    assert result.exit_code == 0, result.output
    expected = [None if text is None else tokenizer(text)["input_ids"] for text in texts]
    assert mldpfs.open("corpus:tokens").to_arrow()["input_ids"].to_pylist() == expected
    assert str(tmp_path) in CliRunner().invoke(main, ["log", "corpus:tokens"]).output


@pytest.mark.parametrize("template", [PLAIN, MARKED], ids=["plain", "marked"])
def test_random_conversations_have_labels_only_for_the_assistant(tokenizer, template):
    rng = random.Random(0)
    contents = ["the user", "😀", "日本語 ", "<start>assistant:", "", "a\n\nb"]
    conversations = [
        [make_message("user", rng.choice(contents))]
        + [make_message(rng.choice(["user", "assistant", "tool"]), rng.choice(contents)) for _ in range(index % 6)]
        + [make_message("assistant", rng.choice(contents), **rng.choice([{}, {"days": 3}, {"city": None}]))]
        for index in range(40)
    ]
    rows = tokenize_chats(tokenizer, [*conversations, None], chat_template=template, batch_size=7).to_pylist()
    assert rows.pop()["labels"] is None
    for messages, row in zip(conversations, rows, strict=True):
        assert row["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=False)
        assert all(label in (-100, token_id) for label, token_id in zip(row["labels"], row["input_ids"], strict=True))
        assert decode_labels(tokenizer, row["labels"]) == [
            tokenizer.apply_chat_template([message], tokenize=False).removeprefix("<start>assistant:")
            for message in messages
            if message["role"] == "assistant"
        ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}", ["b<end>", "d<end><eos>"]),
        (
            TEMPLATE.replace("BODY", "{% if loop.last and m.role == 'assistant' %}(think){% endif %}" + BODY),
            ["b<end>", "(think)d<end>"],
        ),
    ],
    ids=["final eos", "reasoning in the last answer"],
)
def test_templates_that_render_the_last_message_differently(tokenizer, template, expected):
    [labels] = tokenize_chats(tokenizer, [DIALOGUE], chat_template=template)["labels"].to_pylist()
    assert decode_labels(tokenizer, labels) == expected


def test_parquet_structs_and_tools_render_as_the_original_objects(tokenizer, tmp_path):
    conversations = [[DIALOGUE[0], make_message("assistant", "", **item)] for item in ({"city": "Oslo"}, {"days": 3})]
    tools = [{"name": "look_up"}]
    pq.write_table(pa.table({"messages": conversations, "tools": [json.dumps(tools)] * 2}), tmp_path / "chats.parquet")
    mldpfs.import_data(str(tmp_path / "chats.parquet"), "chats")
    ref = mldpfs.tokenize_column("chats", "chats:tokens", tokenizer, chat=True, num_workers=0)
    expected = tokenizer.apply_chat_template(conversations, tools=tools, return_dict=False)
    assert mldpfs.open(ref).to_arrow()["input_ids"].to_pylist() == expected


@pytest.mark.parametrize(
    ("messages", "template", "expected"),
    [
        (DIALOGUE, "{{ messages | length }}" + PLAIN, "id=0.*cannot be identified"),
        ([DIALOGUE[0], make_message("assistant", "", days=3)], TEMPLATE.replace("BODY", "<end>"), "omits the call"),
        ([{"from": "gpt", "value": "a"}], PLAIN, "needs a 'role'"),
        ([make_message("gpt", "a")], PLAIN, "no message has the role 'assistant'"),
        ("plain text", PLAIN, "must be a list of objects"),
        (DIALOGUE, "{{ raise_exception('unsupported') }}", "template raised.*unsupported"),
    ],
)
def test_conversation_without_certain_labels_is_rejected(tokenizer, messages, template, expected):
    with pytest.raises(mldpfs.BadData, match=expected):
        tokenize_chats(tokenizer, [messages], chat_template=template)


def test_invalid_arguments_are_rejected(tokenizer, tmp_path):
    mldpfs.write({"text": ["a"], "number": [1]}, "corpus")
    with pytest.raises(mldpfs.InvalidArgument, match="must hold text"):
        mldpfs.tokenize_column("corpus", "corpus:tokens", tokenizer, column="number")
    with pytest.raises(mldpfs.InvalidArgument, match="need chat=True"):
        mldpfs.tokenize_column("corpus", "corpus:tokens", tokenizer, chat_template=PLAIN)
    with pytest.raises(mldpfs.NotFound, match="cannot load the tokenizer"):
        mldpfs.tokenize_column("corpus", "corpus:tokens", tmp_path)
