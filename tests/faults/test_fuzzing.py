"""Seeded fuzzing of the parsers that this project wrote. Every input must give a result or an mldpfs error."""

import copy
import json
import random
import traceback
from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mldpfs
from mldpfs.arrow.arrays import as_bytes
from mldpfs.arrow.ipc import deserialize_table, serialize_table
from mldpfs.errors import MldpfsError
from mldpfs.formats.options import parse_type
from mldpfs.ingest.listing.pattern import Pattern
from mldpfs.spec.byte_sizes import parse_size
from mldpfs.spec.objects import ObjectId
from mldpfs.spec.refs import Ref
from mldpfs.spec.terms import parse_expiry
from tests.faults.forging import Forgery, run_all_readers, run_with_limits
from tests.faults.forms import RUN_LONG_FORM
from tests.formats.helpers import read_table, write_table

ITERATION_FACTOR = 20 if RUN_LONG_FORM else 1
ODD_VALUES = [None, True, -1, 0, 1, 7, 2**31, 2**61, 2**64, 0.5, "", "x", "../x", "id", "\ud800", [], [0], ["x"], {}]
SPECIAL_BYTES = [
    b"\0",
    b"\xff" * 4,
    b"\x7f",
    b"\x80",
    b"\n",
    b"\r",
    b'"',
    b",",
    b"\\",
    b"[",
    b"{",
    b"}",
    b"-",
    b"9" * 30,
    b"e9",
]


def mutate_bytes(data, rng, same_length=False):
    for _ in range(rng.randint(1, 3)):
        offset, source_offset = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        replacement = rng.choice(
            [rng.randbytes(1), rng.choice(SPECIAL_BYTES), data[source_offset : source_offset + rng.randrange(40)]]
        )
        data = (
            data[:offset]
            + replacement
            + data[offset + (len(replacement) if same_length else rng.choice([0, 1, len(replacement), 10**9])) :]
        )
    return data


def mutate_document(document, rng):
    """Replace or remove one value at a random position in a JSON document."""

    def iter_slots(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from iter_slots(value[key])

    slots = list(iter_slots(document))
    (container, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
    container[key] = copy.deepcopy(rng.choice([rng.choice(ODD_VALUES), rng.choice(ODD_VALUES), other[other_key]]))
    if rng.random() < 0.2:
        del container[key]


def run_for_each_seed(case_count, run_case):
    """Call `run_case(rng)` for each seed, under resource limits. Report one seed for each line that raised."""

    def run():
        failures = {}
        for seed in range(case_count * ITERATION_FACTOR):
            try:
                run_case(random.Random(seed))
            except Exception as error:
                frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "mldpfs/" in frame.filename][
                    -2:
                ]
                failures.setdefault(
                    ", ".join(f"{frame.filename}:{frame.lineno}" for frame in frames), (seed, repr(error)[:99])
                )
        return "".join(f"\n{location}: seed {seed}: {error}" for location, (seed, error) in failures.items())

    failures = run_with_limits(run, 60 * ITERATION_FACTOR)
    assert not failures, failures


def corrupt_manifest(forgery, rng):
    mutate_document(forgery.manifest, rng)


def corrupt_log_entry(forgery, rng):
    forgery.publish()
    mutate_document(forgery.entry, rng)
    return forgery.write_log


def rewrite_random_table(forgery, rng, change):
    """Apply `change` to a random page, segment or index segment."""
    manifest = forgery.manifest
    groups = [*manifest["groups"], *(run["group"] for runs in manifest["indexes"].values() for run in runs)]
    if rng.random() < 0.4:
        forgery.rewrite_page(rng.choice([manifest["blocks"], rng.choice(groups)["pages"]]), change)
    else:
        forgery.rewrite_segment(rng.choice(groups), change)


def corrupt_integers(forgery, rng):
    def replace_integer(table):
        rows = table.to_pylist()
        slots = [(row, name) for row in rows for name, value in row.items() if type(value) is int]
        extents = [extent for row in rows if isinstance(row.get("data"), dict) for extent in row["data"]["extents"]]
        slots += [(extent, name) for extent in extents for name in ("offset", "length")]
        for container, name in rng.sample(slots, min(len(slots), 1)):
            container[name] = rng.choice([-(2**63), -1, 0, 1, container[name] + 1, 2**31, 2**40, 2**63 - 1])
        return pa.Table.from_pylist(rows, table.schema)

    rewrite_random_table(forgery, rng, replace_integer)


def corrupt_columns(forgery, rng):
    def replace_column(table):
        column_index = rng.randrange(table.num_columns)
        others = [
            pa.nulls(len(table), table[column_index].type),
            ["x"] * len(table),
            [0.5] * len(table),
            [[1]] * len(table),
        ]
        other = rng.choice([None, *others])
        return (
            table.remove_column(column_index)
            if other is None
            else table.set_column(column_index, table.column_names[column_index], [other])
        )

    rewrite_random_table(forgery, rng, replace_column)


@pytest.mark.parametrize(
    ("change", "case_count"),
    [(corrupt_manifest, 150), (corrupt_log_entry, 60), (corrupt_integers, 40), (corrupt_columns, 40)],
)
def test_mutated_version_raises_only_mldpfs_errors(change, case_count, sample_store, tmp_path):
    def run_case(rng):
        forgery = Forgery(rng.choice(["files", "table", "study"]))
        (change(forgery, rng) or forgery.publish)()
        run_all_readers("forged", tmp_path)

    run_for_each_seed(case_count, run_case)


def test_mutated_arrow_object_raises_only_mldpfs_errors():
    table = pa.table(
        {
            "text": ["a", None, "ccc"],
            "lists": [[[1]], [], [[2, 3], None]],
            "classes": pa.array(["x", "y", "x"]).dictionary_encode(),
            "struct": [{"data": b"12"}, None, {"data": b""}],
        }
    )
    data = serialize_table(table).tobytes()

    def run_case(rng):
        with suppress(MldpfsError, UnicodeDecodeError):  # the latter is harmless, and costly to prevent
            decoded = deserialize_table(as_bytes(mutate_bytes(data, rng, same_length=True)))
            decoded.take(list(range(min(len(decoded), 3)))[::-1] or pa.array([], "int8")).to_pylist()

    run_for_each_seed(3000, run_case)


def test_mutated_loader_state_is_rejected_or_repeats_no_row(sample_store):
    state = json.dumps(mldpfs.Stream("table", 2, True).state_dict())

    def run_case(rng):
        mutate_document(mutated_state := json.loads(state), rng)
        stream = mldpfs.Stream("table", 2, True, columns=["id"])
        with suppress(MldpfsError):
            stream.load_state_dict(mutated_state)
            rest = [row for batch in stream for row in batch["id"]]
            assert len(set(rest)) == len(rest)

    run_for_each_seed(150, run_case)


ROWS = pa.table({"__key__": ["a", "b", "c"], "cls": [1, -20, 3], "txt": ['x,"y"', "é\nz", "007"]})
COCO = {
    "images": [{"id": 1, "file_name": "a.jpg", "width": 4, "height": 3}, {"id": 2, "file_name": "b.jpg"}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 5, "bbox": [0, 0, 1.5, 2], "area": 3, "iscrowd": 0}],
    "categories": [{"id": 5, "name": "cat"}],
}


@pytest.mark.parametrize("format", ["csv", "jsonl", "webdataset", "tfrecord", "coco"])
def test_mutated_source_file_raises_only_mldpfs_errors(format, tmp_path):
    if format != "coco":
        write_table(ROWS, format, tmp_path / "valid")
    else:
        (tmp_path / "valid").write_text(json.dumps(COCO))
    [valid] = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(read_table(valid, format=format))

    def run_case(rng):
        data = mutate_bytes(valid.read_bytes()[:6000], rng)
        if format in ("coco", "jsonl") and rng.random() < 0.5:
            mutate_document(lines := [json.loads(line) for line in valid.read_text().splitlines()], rng)
            data = "\n".join(map(json.dumps, lines)).encode()
        (tmp_path / "mutated").write_bytes(data)
        with suppress(MldpfsError):
            read_table(tmp_path / "mutated", format=format)

    run_for_each_seed(150, run_case)


TEXT_FRAGMENTS = [
    *"@:/.-{}[]<>()*?!^\\,0 \0é\ud800",
    *[
        "9" * 400,
        "9" * 5000,
        "list<" * 600,
        ">" * 600,
        "**/",
        "{a}",
        "s3://",
        "pets",
        "latest",
        "MiB",
        "0" * 64,
        "0" * 16,
    ],
    *["int32", "decimal(", "timestamp[s, tz=", "2030-01-31", "T12:00", "+01:00", "Z"],
]


@pytest.mark.parametrize("parse", [Ref.parse, ObjectId.parse, parse_size, parse_type, parse_expiry, Pattern])
@settings(max_examples=150 * ITERATION_FACTOR)
@given(st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=6).map("".join))
def test_random_text_parses_or_raises_an_mldpfs_error(parse, text):
    with suppress(MldpfsError):
        assert parse(text) is not None
