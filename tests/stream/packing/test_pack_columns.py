"""Aligned columns, their types and fill values, and the transformers layout."""

import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs import BadData, InvalidArgument, Mix, Pack, Stream
from tests.support.documents import write_token_documents


def write_lists(name, value_type, **columns):
    mldpfs.write(pa.table({key: pa.array(rows, pa.list_(value_type)) for key, rows in columns.items()}), name)


def test_aligned_columns_continue_their_document_at_eos():
    columns = {
        "tokens": [[5, 6], [7], []],
        "labels": [[-100, 6], [-100], []],
        "mask": [[False, True], [False], []],
    }
    mldpfs.write(columns, "chat")
    [batch] = Stream("chat", 1, pack=Pack(list(columns), 8, eos=2, pad={"tokens": 9, "labels": -100}))
    assert batch["tokens"].tolist() == [[5, 6, 2, 7, 2, 2, 9, 9]]
    assert batch["labels"].tolist() == [[-100, 6, 2, -100, -100, -100, -100, -100]]
    assert batch["mask"].tolist() == [[False, True, True, False, False, False, False, False]]


@pytest.mark.parametrize("strategy", ["concatenate", "best_fit"])
def test_aligned_column_comes_from_an_annotation(strategy):
    documents = write_token_documents("text", np.arange(200) % 9)
    labels = [[-token for token in tokens] for tokens in documents]
    mldpfs.annotate("text:labels", {"id": list(range(200))[::-1], "labels": labels[::-1]})
    pack = Pack(["tokens", "labels"], 16, strategy=strategy)
    [batch] = Stream(mldpfs.package("labelled", "text", "text:labels"), 100, True, pack=pack)
    assert (batch["labels"] == -batch["tokens"]).all()
    assert np.count_nonzero(batch["labels"]) == sum(map(len, documents))


@pytest.mark.parametrize("strategy", ["concatenate", "best_fit"])
def test_length_mismatch_names_the_row(strategy):
    columns = {"id": ["a", "b", "c"], "tokens": [[1], [2, 3], [4]], "labels": [[1], [2], [3, 4]]}
    mldpfs.write(columns, "text", key="id")
    pack = Pack(["tokens", "labels"], 4, strategy=strategy)
    with pytest.raises(BadData, match=r"row 1 \(id='b'\) has 2 values in 'tokens' and 1 in 'labels'"):
        list(Stream("text", 1, pack=pack))
    assert len(list(Stream("text", 1, pack=pack, where="id = 'a'"))) == 1


def test_dtype_widens_before_padding_and_rejects_overflow():
    write_lists("text", pa.uint16(), tokens=[[1, 65535]])
    [batch] = Stream("text", 1, pack=Pack("tokens", 4, eos=70_000, pad=-1, dtype="int32"))
    assert batch["tokens"].dtype == np.int32 and batch["tokens"].tolist() == [[1, 65535, 70_000, -1]]
    with pytest.raises(BadData, match="value 65535, which Pack's dtype=int16 cannot hold"):
        list(Stream("text", 1, pack=Pack("tokens", 4, dtype=np.int16)))


def test_mixture_of_token_types_yields_their_common_type():
    write_lists("narrow", pa.uint8(), tokens=[[200, 201]])
    write_lists("wide", pa.int32(), tokens=[[-5, 70_000]])
    [batch] = Stream(Mix({"narrow": 1, "wide": 1}), 2, pack=Pack("tokens", 2))
    assert sorted(batch["tokens"].tolist()) == [[-5, 70_000], [200, 201]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": []}, "column must be a name"),
        ({"column": ["tokens", "tokens"]}, "different names"),
        ({"column": ["weights", "tokens"]}, "lists of integers"),
        ({"column": ["tokens", "id"]}, "lists of numbers"),
        ({"pad": {"labels": 0}}, "pad names 'labels'"),
        ({"pad": {"tokens": 0.5}}, "pad=0.5 does not fit"),
        ({"dtype": "float32"}, "dtype must be"),
        ({"dtype": "int32", "layout": "transformers"}, "yields int64"),
        ({"strategy": "first_fit"}, "strategy must be one of"),
        ({"column": ["tokens", "weights"], "layout": "transformers"}, "would ignore 'weights'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    write_token_documents("text", [3])
    with pytest.raises(InvalidArgument, match=message):
        Stream("text", 1, pack=Pack(**{"column": "tokens", "length": 8} | options))


def test_transformers_layout_marks_documents_and_padding():
    write_lists("text", pa.uint16(), tokens=[[5, 6], [7], [8, 9, 10]])
    [batch] = Stream("text", 2, pack=Pack("tokens", 6, eos=2, strategy="best_fit", layout="transformers"))
    assert {name: np.asarray(value).tolist() for name, value in batch.items()} == {
        "input_ids": [[7, 2, 8, 9, 10, 2], [5, 6, 2, 0, 0, 0]],
        "labels": [[-100, 2, -100, 9, 10, 2], [-100, 6, 2, -100, -100, -100]],
        "position_ids": [[0, 1, 0, 1, 2, 3], [0, 1, 2, 0, 1, 2]],
        "cu_seq_lens_q": [0, 2, 6, 9, 12],
        "cu_seq_lens_k": [0, 2, 6, 9, 12],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
    }
    assert batch["input_ids"].dtype == batch["labels"].dtype == batch["position_ids"].dtype == np.int64
    assert batch["cu_seq_lens_q"].dtype == np.int32
