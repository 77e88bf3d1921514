"""Statistics and indexes skip blocks, and never a row that a filter selects."""

import datetime
import random
import subprocess
import sys
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import InvalidArgument
from mldpfs.table.query.predicates import extract_predicate
from mldpfs.table.query.pruning import find_candidate_rows
from mldpfs.table.query.sql_expression import Condition
from mldpfs.table.query.sql_parser import open_sandbox

ROW_COUNT = 600
FIRST_DAY = datetime.datetime(2024, 1, 1)
TIMES = ["'2024-01-05'", "DATE '2024-01-09'", "'2024-01-07 06:00'", "TIMESTAMP '2024-01-07 06:00:00.500'"]
NUMBERS = ["-3", "0", "17", "17.5", "0.1", "5.9", "1e1", "'17'", "NULL", "99999999999999999999999"]
LITERALS = {
    "n": NUMBERS,
    "f": [*NUMBERS, "'nan'"],
    "money": NUMBERS[:7],
    "s": ["'a017'", "'a0'", "''", "'é'", "'A017' COLLATE NOCASE"],
    "word": ["'w3'", "'w'"],
    "day": TIMES,
    "at": [*TIMES, "'2024-01-07 06:00:00+09'"],
    "flag": ["true", "false"],
}
OTHER_CONDITIONS = [
    "s LIKE 'a01%'",
    "s LIKE 'a_1%'",
    "s LIKE '%7'",
    "starts_with(s, 'a1')",
    "s ILIKE 'A01%'",
    "flag",
    "NOT flag",
]


def make_table():
    row_indices = np.arange(ROW_COUNT)
    is_null = (row_indices % 37 == 0) | (row_indices > 560)
    return pa.table(
        {
            "id": row_indices,
            "n": pa.array(row_indices // 4 - 20, mask=is_null),
            "f": pa.array(np.where(row_indices % 211 == 5, np.nan, row_indices / 10).astype(np.float32), mask=is_null),
            "money": pa.array([Decimal(int(index)) / 10 for index in row_indices], pa.decimal128(9, 2)),
            "s": pa.array(
                [f"a{index // 3:03}" + "z" * 300 * (index == 99) for index in row_indices.tolist()], mask=is_null
            ),
            "word": pa.array([f"w{index // 100}" for index in row_indices]).dictionary_encode(),
            "day": [(FIRST_DAY + datetime.timedelta(days=index // 40)).date() for index in row_indices.tolist()],
            "at": pa.array(
                [FIRST_DAY + datetime.timedelta(hours=index / 2) for index in row_indices.tolist()], pa.timestamp("s")
            ),
            "flag": row_indices > 400,
        }
    )


def make_condition(rng, depth=0):
    if depth < 2 and rng.random() < 0.35:
        left, operator = make_condition(rng, depth + 1), rng.choice(["AND", "OR", "AND NOT"])
        return f"({left} {operator} {make_condition(rng, depth + 1)})"
    name = rng.choice(list(LITERALS))
    column, (first_literal, second_literal) = f'"{name}"', rng.choices(LITERALS[name], k=2)
    operator = rng.choice(["=", "<", "<=", ">", ">=", "!="])
    forms = [
        f"{column} {operator} {first_literal}",
        f"{first_literal} {operator} {column}",
        f"{column} BETWEEN {first_literal} AND {second_literal}",
    ]
    others = [
        f"{column} IN ({first_literal}, {second_literal})",
        f"{column} IS {rng.choice(['', 'NOT'])} NULL",
        rng.choice(OTHER_CONDITIONS),
    ]
    return f"({rng.choice(forms + others)})"


@pytest.mark.parametrize("indexed", [False, True])
def test_filter_matches_duckdb(indexed):
    mldpfs.write(make_table(), "t", key="id", hash_order=indexed, block_size=2048)
    for column in LITERALS if indexed else ():
        mldpfs.index("t", column)
    dataset, rng, pruned_count = mldpfs.open("t"), random.Random(indexed), 0
    with open_sandbox(threads=1) as connection:
        connection.register("source", make_table())
        connection.sql("CREATE TABLE t AS FROM source")
        for _ in range(60):
            where = make_condition(rng)
            expected = [
                row_id for (row_id,) in connection.sql(f"SELECT id FROM t WHERE {where} ORDER BY id").fetchall()
            ]
            assert sorted(dataset.to_arrow(["id"], where)["id"].to_pylist()) == expected, where
            predicate = extract_predicate(Condition(where, dataset.schema).tree, dataset.schema)
            pruned_count += find_candidate_rows(dataset.pinned.table, predicate).row_count < ROW_COUNT
    assert pruned_count > 15


def test_find_takes_python_values_with_or_without_an_index():
    mldpfs.write(make_table(), "t", block_size=2048)
    for column, value, ids in [
        ("n", -18, [8, 9, 10, 11]),
        ("f", [0.1, 0.2], [1, 2]),
        ("at", FIRST_DAY, [0]),
        ("s", [], []),
    ]:
        assert mldpfs.open("t").find(column, value)["id"].to_pylist() == ids
        assert mldpfs.open(mldpfs.index("t", column)).find(column, value)["id"].to_pylist() == ids
    with pytest.raises(InvalidArgument, match="type int64, unlike '1'"):
        mldpfs.open("t").find("n", "1")


def test_cold_reads_fetch_only_matching_blocks(s3_store, proxy, tmp_path):
    rng = np.random.default_rng(0)
    data = {"id": rng.permutation(40_000), "day": rng.integers(0, 400, 40_000), "user": rng.permutation(40_000)}
    mldpfs.write(
        data | {"x": rng.random((40_000, 16))}, ref := f"{s3_store}/t", key="id", sort_by="day", block_size=65536
    )
    assert mldpfs.index(ref, "user").version == (1, 0, 1)
    reads = {
        "key": lambda dataset: [dataset.get(777)],
        "index": lambda dataset: dataset.find("user", 777),
        "where": lambda dataset: dataset.to_arrow(where="user = 777"),
        "range": lambda dataset: dataset.to_arrow(where="day = 200"),
    }
    for name, read in reads.items():
        dataset = mldpfs.open(ref, cache_dir=str(tmp_path / name))
        proxy.clear_requests()
        assert len(read(dataset)) == (np.sum(data["day"] == 200) if name == "range" else 1)
        assert len(proxy.list_requests("GET")) <= 5, name
    proxy.clear_requests()
    stream = mldpfs.Stream(ref, batch_size=8, where="user < 3", cache_dir=str(tmp_path / "stream"))
    assert sorted(next(iter(stream))["user"]) == [0, 1, 2]
    assert len(proxy.list_requests("GET", "objects/")) <= 8


def test_index_survives_reimport_and_lookups_do_not_import_pandas():
    data = {"id": ["a", "b"], "split": ["train", "eval"], "blob": [b"x" * 5000] * 2}
    mldpfs.write(data, "t", key="id")
    assert mldpfs.index("t", "split") == mldpfs.write(data, "t", key="id")
    reads = "d.get('a'); d.find('split', 'eval'); d.to_arrow(split='eval'); d.take([1])"
    if int(duckdb.__version__.partition(".")[0]) > 1:  # DuckDB 1 imports it by itself
        reads += "; d.to_arrow(where='length(id) > 0')"
    program = f"import sys, mldpfs; d = mldpfs.open('t'); {reads}; print('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
