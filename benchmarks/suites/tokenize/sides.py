"""The corpus, and one function for each side that returns tokens per second. Each runs in a fresh process."""

from __future__ import annotations

import shutil
import time

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import PreTrainedTokenizerFast

import mldpfs
from mldpfs import tokenize_column
from mldpfs.catalog.tokenizing import loading  # noqa: F401  # imports are not timed for any side

_WORD_COUNT = 100_000


def create_corpus(directory: str, row_count: int) -> None:
    """Write documents of Zipf-distributed words with log-normal lengths, and train a tokenizer like GPT-2's on them."""
    rng = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfwyp"))
    words = np.array(["".join(rng.choice(letters, size)) for size in rng.integers(2, 9, _WORD_COUNT)], object)
    weights = 1 / np.arange(1, _WORD_COUNT + 1)
    lengths = rng.lognormal(5.3, 0.8, row_count).astype(int) + 1
    corpus_words = rng.choice(words, lengths.sum(), p=weights / weights.sum())
    texts = [" ".join(document) + "." for document in np.split(corpus_words, lengths.cumsum()[:-1])]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=50_000, show_progress=False)
    tokenizer.save(f"{directory}/tokenizer.json")
    table = pa.table({"id": np.arange(row_count), "text": texts})
    mldpfs.write(table, f"{directory}/store/corpus", key="id")
    datasets.Dataset(table).save_to_disk(f"{directory}/hf")


def _count_tokens(input_ids: pa.ChunkedArray) -> int:
    return pc.sum(pc.list_value_length(input_ids)).as_py()


def measure_mldpfs(directory: str, scratch: str, **options: int) -> float:
    store = shutil.copytree(f"{directory}/store", f"{scratch}/store")
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=f"{directory}/tokenizer.json")
    start_time = time.perf_counter()
    ref = tokenize_column(f"{store}/corpus", "corpus:tokens", tokenizer, **options)
    seconds = time.perf_counter() - start_time
    return _count_tokens(mldpfs.open(ref).to_arrow()["input_ids"]) / seconds


def measure_tokenizer(directory: str, scratch: str, batch_size: int) -> float:
    """Time the tokenizer's fastest call on strings that are in memory. The ids are neither read nor stored."""
    texts = datasets.load_from_disk(f"{directory}/hf").data["text"].to_pylist()
    tokenizer = Tokenizer.from_file(f"{directory}/tokenizer.json")
    start_time = time.perf_counter()
    token_count = sum(
        sum(map(len, tokenizer.encode_batch_fast(texts[start : start + batch_size])))
        for start in range(0, len(texts), batch_size)
    )
    return token_count / (time.perf_counter() - start_time)


def measure_hf_datasets(directory: str, scratch: str, batch_size: int, num_proc: int) -> float:
    """Time `map` with the same call of the Rust tokenizer, which is faster than calling it through transformers."""
    datasets.disable_progress_bars()
    tokenizer = Tokenizer.from_file(f"{directory}/tokenizer.json")

    def encode_texts(texts: list[str]) -> dict[str, list[list[int]]]:
        return {"input_ids": [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]}

    start_time = time.perf_counter()
    result = datasets.load_from_disk(f"{directory}/hf").map(
        encode_texts,
        batched=True,
        batch_size=batch_size,
        input_columns="text",
        remove_columns="text",
        num_proc=num_proc or None,
        cache_file_name=f"{scratch}/tokens.arrow",
        new_fingerprint="tokens",  # skips hashing the tokenizer
    )
    seconds = time.perf_counter() - start_time
    return _count_tokens(result.data["input_ids"]) / seconds
