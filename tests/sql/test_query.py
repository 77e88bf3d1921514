"""SQL over references, and `Dataset.map`."""

import math
import pickle

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import mldpfs
from mldpfs.catalog.batch_map import load_results, store_results
from mldpfs.catalog.map_function import create_block_mapper, publish_map_results
from mldpfs.errors import BadData, Corrupt, InvalidArgument, NotFound
from mldpfs.table.inspect.reachability import iter_all_objects
from mldpfs.versions.commit.publisher import open_publisher

IDS = np.arange(3000)
PETS = pa.table(
    {"id": IDS, "age": pa.array(IDS % 13, mask=IDS % 500 == 0), "name": [f"pet {index:04}" for index in IDS]}
)
TOYS = pa.table({"id": IDS[::3], "age": IDS[::3] % 5})


@pytest.fixture
def pets():
    return mldpfs.write(PETS, "pets", key="id", block_size=4096)


def test_results_equal_duckdb_on_arrow_tables(pets):
    mldpfs.write(TOYS, "toys", block_size=1024)
    connection = duckdb.connect()
    connection.register("pets", PETS)
    connection.register("toys", TOYS)
    for sql in [
        "SELECT count(*) FROM pets",
        "SELECT name FROM pets WHERE id BETWEEN 100 AND 120 AND age > 3",
        "SELECT age, count(*) FROM pets p WHERE p.name LIKE 'pet 01%' OR id = 2999 GROUP BY age",
        "SELECT a.id, b.id FROM pets a JOIN pets b ON a.id + 2000 = b.id WHERE a.id < 5 AND b.id > 2002",
        "SELECT p.id FROM pets p LEFT JOIN toys t USING (id) WHERE t.age IS NULL AND p.id < 50",
        "SELECT t.id FROM pets p RIGHT JOIN toys t USING (id) WHERE p.age IS NULL",
        "SELECT id FROM pets WHERE id < 9 UNION ALL SELECT id FROM pets WHERE id > 2990",
        "SELECT id FROM pets WHERE id < 30 AND age > (SELECT avg(age) FROM pets)",
        "WITH pets AS (SELECT id + 1000 AS id FROM pets) SELECT * FROM pets WHERE id < 1003",
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 3) FROM r JOIN pets ON id = n",
        "SELECT age FROM pets AS p(age, id) WHERE age = 2000",
        "SELECT p.id, t.id FROM pets p POSITIONAL JOIN toys t WHERE p.id = 700",
        "SELECT id + 5 AS id FROM pets WHERE id = 2000",
    ]:
        expected = connection.sql(sql).to_arrow_table()
        actual = mldpfs.query(sql)
        assert len(expected), sql
        assert sorted(map(str, zip(*actual.columns))) == sorted(map(str, zip(*expected.columns))), sql


def test_nan_compares_greater_than_numbers():
    mldpfs.write({"id": [1, 2, 3], "x": [1.0, float("nan"), 7.0]}, "t")
    assert mldpfs.query("SELECT id FROM t WHERE x > 5")["id"].to_pylist() == [2, 3]


@pytest.mark.parametrize(
    "where", ["x = 'inf'", "x > 'inf'", "x IN (1, 'nan')", "y > 5 AND x = 'nan'", "s.a > 5", "x IN (SELECT y FROM t)"]
)
def test_float_filters_equal_those_on_a_native_duckdb_table(where):
    values = [1.0, math.nan, math.inf, 7.0]
    table = pa.table({"id": range(4), "x": values, "y": [1, math.nan, 2, 3], "s": [{"a": value} for value in values]})
    mldpfs.write(table, "t")
    sql = f"SELECT id FROM t WHERE {where} ORDER BY id"
    with duckdb.connect() as connection:
        connection.from_arrow(table).create("t")
        assert mldpfs.query(sql) == connection.sql(sql).to_arrow_table()


def test_filter_reads_a_column_with_any_name():
    mldpfs.write({"a.b": [1, 2], 'say "x"\n': [3, 4], "other": ["a.b", "c"]}, "t")
    assert mldpfs.query('SELECT other FROM t WHERE "a.b" > 0 AND "say ""x""\n" = 4').to_pylist() == [{"other": "c"}]


def test_columns_and_filters_are_pushed_down(s3_store, proxy, tmp_path):
    rng = np.random.default_rng(0)
    data = {"id": range(500), "tag": rng.permutation(500), "data": [rng.bytes(10_000) for _ in range(500)]}
    ref = mldpfs.write(data, f"{s3_store}/t", key="id", block_size=1 << 18)
    proxy.clear_requests()
    assert mldpfs.query(f"SELECT sum(tag) AS n FROM (SELECT * FROM '{ref}')")["n"].to_pylist() == [124750]
    actual = mldpfs.query(f"SELECT data FROM '{ref}' WHERE tag = 7 AND id >= 0")
    assert actual["data"].to_pylist() == [data["data"][data["tag"].tolist().index(7)]]
    assert proxy.count_downloaded_bytes() < 100_000


def test_into_publishes_a_dataset_an_annotation_or_a_split(pets):
    sql = "SELECT id, name FROM 'pets@1' WHERE id < 3"
    young = mldpfs.open(mldpfs.query(sql, into="young", key="id"))
    assert young.get(2) == {"id": 2, "name": "pet 0002"}
    assert (young.pinned.record.entry["inputs"], young.pinned.record.entry["query"]) == (["pets@1.0.0"], sql)
    mldpfs.write({"id": [-1], "age": [1], "name": ["late"]}, "pets", append=True)
    old = mldpfs.open(mldpfs.query("SELECT id, age > 9 AS old FROM 'pets@1.0.0' WHERE id < 12", into="pets:old"))
    assert (len(old), old.get(11)["old"], old.get(12)["old"]) == (3000, True, None)
    split_ref = mldpfs.query("SELECT id, if(id % 2 = 0, 'train', 'eval') AS split FROM pets", into="pets:sides")
    assert mldpfs.open(split_ref).pinned.record.role == "split"
    assert len(mldpfs.open(mldpfs.package("p", "pets", split_ref)).to_arrow(split="eval")) == 1501
    mldpfs.query("FROM fixes", into="young", upsert=True, tables={"fixes": pa.table({"id": [2], "name": ["Rex"]})})
    assert mldpfs.open("young").get(2)["name"] == "Rex"


@pytest.mark.parametrize(
    ("sql", "error", "message"),
    [
        ("SELECT * FROM pets@1", InvalidArgument, "goes in quotes"),
        ("DROP TABLE pets", InvalidArgument, "one SELECT"),
        ("SELECT 1; SELECT 2", InvalidArgument, "one SELECT"),
        ("SELECT nothing FROM pets", InvalidArgument, "nothing"),
        ("SELECT name::INT FROM pets", InvalidArgument, "Conversion"),
        ("SELECT * FROM nobody", NotFound, "no nobody"),
    ],
)
def test_invalid_queries_raise(pets, sql, error, message):
    with pytest.raises(error, match=message):
        mldpfs.query(sql)


def test_query_cannot_read_files(pets, tmp_path):
    (tmp_path / "own.csv").write_text("a\n1\n")
    with pytest.raises(InvalidArgument, match="disabled"):
        mldpfs.query(f"FROM read_csv('{tmp_path}/own.csv')")


def test_missing_segment_fails_query(pets, isolation, tmp_path):
    *_, last = iter_all_objects(mldpfs.open(pets).pinned.table)
    (isolation / "store" / last.object.path).unlink()
    with pytest.raises(Corrupt, match="missing"):
        mldpfs.query("SELECT max(name), max(age) FROM pets", cache_dir=str(tmp_path))


def double_ids(batch):
    batch["id"] *= 2
    return {"twice": batch["id"], "found": [[1.5] * int(index > 4000) for index in batch["id"]]}


@pytest.mark.parametrize("key", ["id", None])
def test_map_publishes_result_for_each_selected_row(key):
    pets = mldpfs.open(mldpfs.write(PETS, "pets", key=key, block_size=4096))
    sizes = []

    def record_batch_size(batch):
        sizes.append(len(batch["id"]))
        return double_ids(batch)

    ref = pets.map(record_batch_size, "pets:twice", columns=["id"], where="id % 3 = 0", batch_size=300)
    assert sizes == [300, 300, 300, 100]
    actual = mldpfs.open(mldpfs.package("p", "pets", ref)).to_arrow()
    assert actual["twice"].to_pylist() == [None if index % 3 else 2 * index for index in IDS]
    assert actual["found"][2997].as_py() == [1.5]


def test_map_over_a_package_annotates_its_dataset(pets):
    package = mldpfs.open(mldpfs.package("few", pets, where="id % 100 = 1"))
    scores = mldpfs.open(package.map(lambda rows: rows.select(["age"]).rename_columns(["score"]), "pets:s", arrow=True))
    assert (len(scores), scores.get(101)["score"], scores.get(102)["score"]) == (3000, 101 % 13, None)
    assert scores.pinned.record.entry["inputs"] == ["few@1.0.0"]


def test_map_rejects_invalid_results(pets):
    dataset = mldpfs.open(pets)
    with pytest.raises(BadData, match="received 256 rows and returned 1"):
        dataset.map(lambda batch: {"n": [1]}, "pets:n", columns=["id"])
    with pytest.raises(BadData, match="must name its results"):
        dataset.map(lambda batch: batch["id"], "pets:n", columns=["id"])
    with pytest.raises(InvalidArgument, match="part of"):
        dataset.map(lambda batch: pytest.fail("it ran"), "other:n")


def test_blocks_can_be_computed_elsewhere_and_committed_in_any_order(pets):
    dataset = mldpfs.open(pets)
    mapper = pickle.loads(pickle.dumps(create_block_mapper(dataset.select(["id"]), double_ids)))
    with open_publisher("pets:twice", dataset.pinned.settings) as publisher:
        object_ids = [store_results(publisher.uploader, mapper.compute([block])) for block in mapper.view.list_blocks()]
        ref = publish_map_results(publisher, dataset.pinned, load_results(publisher.objects, reversed(object_ids)))
    assert mldpfs.open(ref).to_arrow()["twice"].to_pylist() == (2 * IDS).tolist()


def test_columns_that_differ_only_in_case_are_not_confused():
    mldpfs.write({"a": [1, 2], "A": [2, 1], "b": [0, 1]}, "t")
    assert mldpfs.open("t").to_arrow(where="b = 1").to_pylist() == [{"a": 2, "A": 1, "b": 1}]
    with pytest.raises(InvalidArgument, match="differ only in case"):
        mldpfs.open("t").to_arrow(where='"A" = 1')
    with pytest.raises(InvalidArgument, match="differ only in case"):
        mldpfs.query('SELECT "A" FROM t')


def test_count_reads_no_rows(s3_store, proxy):
    mldpfs.write({"data": [bytes([index]) * 5000 for index in range(9)], "id": range(9)}, f"{s3_store}/t")
    ref = mldpfs.package("p", f"{s3_store}/t", where="id > 1")
    proxy.clear_requests()
    assert mldpfs.query(f"SELECT count(*) + 1 AS n FROM '{ref}'").to_pylist() == [{"n": 8}]
    assert len(proxy.list_requests("GET", "objects/")) <= 1


def test_split_with_repeated_key_is_rejected():
    mldpfs.write({"id": [1, 2]}, "t", key="id")
    with pytest.raises(BadData, match="these have several"):
        mldpfs.query("SELECT id, unnest(['train', 'eval']) AS split FROM t", into="t:split")


def test_map_upsert_orders_erasure_successors_by_original_version():
    mldpfs.open(mldpfs.write({"id": [1, 2]}, "t", key="id")).map(lambda batch: {"n": batch["id"]}, "t:n")
    mldpfs.write({"id": [1, 3]}, "t", key="id")
    mldpfs.erase("t", [2])
    ref = mldpfs.open("t").map(lambda batch: {"n": -batch["id"]}, "t:n", upsert=True)
    assert mldpfs.open(ref).to_arrow().to_pydict() == {"id": [1, 3], "n": [-1, -3]}
