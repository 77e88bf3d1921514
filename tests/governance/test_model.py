"""A stateful property test that compares random sequences of operations with a model made of dicts."""

import itertools
import random
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import mldpfs
from mldpfs.arrow.ipc import serialize_table
from mldpfs.errors import InvalidArgument, NotFound, NotPermitted
from mldpfs.spec.refs import Ref
from tests.governance.traces import find_files_containing

DATASET, LABELS, SPLIT, PACKAGE, DERIVED = NAMES = ["d", "d:labels", "d:sides", "pack", "derived"]
SCHEMA = pa.schema({"id": pa.string(), "n": pa.int64(), "blob": pa.binary(), "tag": pa.dictionary("int32", "string")})
KEYS = [f"key-{number}-" for number in range(10)]

key_lists = st.lists(st.sampled_from(KEYS), min_size=1, max_size=5, unique=True)
version_choices = st.integers(0, 30)


@dataclass
class Version:
    ref: Ref
    rows: dict  # by key
    columns: list
    pins: list = field(default_factory=list)
    status: str = "published"
    first_read: bytes = b""


def require_published(name):
    return precondition(lambda self: self.get_newest(name) is not None)


class Platform(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory, self.patch = Path(tempfile.mkdtemp()), pytest.MonkeyPatch()
        self.patch.setenv("MLDPFS_STORE", str(self.directory / "store"))
        self.patch.setenv("MLDPFS_CACHE_DIR", str(self.directory / "cache"))
        self.patch.setenv("MLDPFS_PURPOSE", "research")
        self.patch.setattr("os.fsync", lambda _: None)
        self.versions = {name: [] for name in NAMES}  # oldest first
        self.draft, self.erased, self.split_names, self.restricted = {}, set(), {}, False
        self.clock = itertools.count()

    def teardown(self):
        try:
            self.check_everything()
        finally:
            self.patch.undo()
            shutil.rmtree(self.directory)

    def get_newest(self, name):
        return next((other for other in reversed(self.versions[name]) if other.status == "published"), None)

    def list_live(self, *names):
        return [other for name in names or NAMES for other in self.versions[name] if other.status != "purged"]

    def make_rows(self, keys, columns=SCHEMA.names):
        rows = {}
        for key in keys:
            n = next(self.clock)
            blob = key.encode() + random.Random(n).randbytes(4200)
            values = {"id": key, "n": n, "blob": blob, "tag": f"{key}{n % 2}", "twice": -n}
            rows[key] = {column: values[column] for column in columns}
        return rows

    def as_table(self, rows, columns):
        types = {field.name: field.type for field in SCHEMA} | {"twice": pa.int64()}
        return pa.Table.from_pylist(list(rows.values()), pa.schema({column: types[column] for column in columns}))

    def drop_erased(self, rows):
        return {key: row for key, row in rows.items() if key not in self.erased}

    def record_publish(self, ref, rows, columns=None, **fields):
        versions, last = self.versions[ref.full_name], self.get_newest(ref.full_name)
        new = Version(ref, rows, columns or last.columns, **fields)
        if last is not None and last.ref == ref:
            assert (last.rows, last.columns) == (new.rows, new.columns), "a change made no version"
            return
        assert all(other.ref.version < ref.version for other in versions)
        if last is not None and last.ref.version == max(other.ref.version for other in versions):
            if last.columns != new.columns:
                assert ref.version[0] > last.ref.version[0]
            elif last.rows != new.rows:
                assert ref.version[:2] > last.ref.version[:2]
        versions.append(self.record_first_read(new))

    def record_first_read(self, version):
        dataset = mldpfs.open(version.ref)
        table = dataset.to_arrow()
        assert (table.column_names, len(dataset)) == (version.columns, len(version.rows))
        assert {row["id"]: row for row in table.to_pylist()} == version.rows
        version.first_read = serialize_table(table).tobytes()
        return version

    @initialize(keys=key_lists)
    def initialize_store(self, keys):
        self.write(keys + [key for key in KEYS[:3] if key not in keys], False)
        self.annotate(keys, False)
        self.split()
        self.package(0, 0, None)

    @rule(keys=key_lists, ordered=st.booleans())
    def write(self, keys, ordered):
        rows = self.make_rows(keys)
        table = self.as_table(rows, SCHEMA.names)
        ref = mldpfs.write(table, DATASET, "id", block_size=12000, hash_order=ordered)
        self.record_publish(ref, self.drop_erased(rows), SCHEMA.names)

    @require_published(DATASET)
    @rule(keys=key_lists, append=st.booleans())
    def add_rows(self, keys, append):
        base = self.get_newest(DATASET)
        rows = self.make_rows([key for key in keys if not (append and key in base.rows)], base.columns)
        table = self.as_table(rows, base.columns)
        ref = mldpfs.write(table, DATASET, append=True) if append else mldpfs.upsert(table, DATASET)
        self.record_publish(ref, base.rows | self.drop_erased(rows))

    @require_published(DATASET)
    @rule(rest=st.integers(0, 2))
    def delete(self, rest):
        rows = {key: row for key, row in self.get_newest(DATASET).rows.items() if row["n"] % 3 != rest}
        self.record_publish(mldpfs.delete(DATASET, f"n % 3 = {rest}"), rows)

    @precondition(lambda self: self.get_newest(DATASET) and not self.draft)
    @rule()
    def add_or_drop_a_column(self):
        base = self.get_newest(DATASET)
        if "twice" in base.columns:
            ref, columns = mldpfs.drop_column(DATASET, "twice"), SCHEMA.names
        else:
            ref, columns = mldpfs.add_column(DATASET, "twice", "2 * n"), [*SCHEMA.names, "twice"]
        rows = {key: {column: row.get(column, 2 * row["n"]) for column in columns} for key, row in base.rows.items()}
        self.record_publish(ref, rows, columns)

    @require_published(DATASET)
    @rule(how=st.sampled_from(["index", "compact", "sort"]))
    def rewrite_layout(self, how):
        ref = mldpfs.index(DATASET, "n") if how == "index" else mldpfs.compact(DATASET, ["n"] * (how == "sort"))
        self.record_publish(ref, self.get_newest(DATASET).rows)

    @require_published(DATASET)
    @rule(keys=key_lists, upsert=st.booleans(), by=st.sampled_from(["annotate", "draft", "map"]))
    def annotate(self, keys, upsert, by="annotate"):
        dataset, base = self.get_newest(DATASET), upsert and self.get_newest(LABELS)
        labels = {key: f"{key}{next(self.clock)}" for key in keys if key in dataset.rows}
        if labels:
            columns = {"id": list(labels), "label": list(labels.values())}
            if by == "draft" and upsert:
                with mldpfs.draft(LABELS) as draft:
                    draft.put(pa.table(columns))
                    ref = draft.publish()
            elif by == "map" and not upsert:
                where = f"id IN {list(labels)}"
                ref = mldpfs.open(DATASET).map(
                    lambda batch: {"label": [*map(labels.get, batch["id"])]}, LABELS, where=where
                )
            else:
                ref = mldpfs.annotate(LABELS, columns, upsert=upsert)
            old = {key: row["label"] for key, row in base.rows.items()} if base else {}
            rows = {key: {"id": key, "label": (old | labels).get(key)} for key in dataset.rows}
            self.record_publish(ref, rows, ["id", "label"], pins=[dataset.ref])

    @require_published(LABELS)
    @rule(keys=key_lists)
    def delete_labels(self, keys):
        base = self.get_newest(LABELS)
        rows = {key: row | {"label": None} if key in keys else row for key, row in base.rows.items()}
        self.record_publish(mldpfs.delete(LABELS, keys=keys), rows, pins=base.pins)

    def get_split_name(self, key):
        """Return the split of `key`, as computed once in a separate store. It must never change."""
        if key not in self.split_names:
            other_ref = f"{self.directory}/sides/d"
            mldpfs.write({"id": KEYS}, other_ref, "id")
            split_rows = mldpfs.open(mldpfs.split(f"{other_ref}:sides", {"a": 1, "b": 1})).to_arrow().to_pylist()
            self.split_names = {row["id"]: row["split"] for row in split_rows}
            shutil.rmtree(self.directory / "sides")
        return self.split_names[key]

    @require_published(DATASET)
    @rule()
    def split(self):
        dataset = self.get_newest(DATASET)
        rows = {key: {"id": key, "split": self.get_split_name(key)} for key in dataset.rows}
        self.record_publish(mldpfs.split(SPLIT, {"a": 1, "b": 1}), rows, ["id", "split"], pins=[dataset.ref])

    @precondition(lambda self: self.list_live(DATASET) and self.list_live(LABELS) and self.list_live(SPLIT))
    @rule(dataset=version_choices, labels=version_choices, where=st.none() | st.integers(0, 1))
    def package(self, dataset, labels, where):
        dataset, labels, split = (
            choose_version(self.list_live(DATASET), dataset),
            choose_version(self.list_live(LABELS), labels),
            self.list_live(SPLIT)[-1],
        )
        pins = [dataset.ref, labels.ref, split.ref]
        ref = mldpfs.package(PACKAGE, *pins, where=None if where is None else f"n % 2 = {where}")
        rows = {
            key: row | {"label": labels.rows.get(key, {}).get("label"), "split": self.get_split_name(key)}
            for key, row in dataset.rows.items()
            if where in (None, row["n"] % 2)
        }
        self.record_publish(ref, rows, [*dataset.columns, "label", "split"], pins=pins)

    @require_published(DATASET)
    @rule()
    def query(self):
        source = self.get_newest(DATASET)
        ref = mldpfs.query(f"SELECT 'n' || n AS id FROM '{source.ref}'", into=DERIVED)
        is_new = ref not in [other.ref for other in self.versions[DERIVED]]
        self.record_publish(ref, {f"n{row['n']}": {"id": f"n{row['n']}"} for row in source.rows.values()}, ["id"])
        edges = mldpfs.lineage(ref, depth=1)["edges"]
        assert not is_new or {"from": str(source.ref), "to": str(ref), "relation": "input"} in edges

    @precondition(lambda self: self.list_live(DATASET))
    @rule(old=version_choices, new=version_choices)
    def diff(self, old, new):
        old, new = (choose_version(self.list_live(DATASET, LABELS, PACKAGE), choice) for choice in (old, new))
        diff, common_columns = mldpfs.diff(old.ref, new.ref), set(old.columns) & set(new.columns)
        changed = {
            key
            for key in old.rows.keys() & new.rows
            for column in common_columns
            if old.rows[key][column] != new.rows[key][column]
        }
        expected = [new.rows.keys() - old.rows, old.rows.keys() - new.rows, changed]
        assert [set(keys.to_pylist()) for keys in (diff.added, diff.removed, diff.changed)] == expected

    def merge_draft(self):
        return {key: row for key, row in (self.get_newest(DATASET).rows | self.draft).items() if row is not None}

    @precondition(lambda self: self.get_newest(DATASET) and self.get_newest(DATASET).columns == SCHEMA.names)
    @rule(put=key_lists, delete=st.sampled_from(KEYS), publish=st.booleans())
    def update_draft(self, put, delete, publish):
        rows = self.make_rows(put)
        with mldpfs.draft(DATASET) as draft:
            draft.put(list(rows.values()))
            draft.delete(delete)
            self.draft |= self.drop_erased(rows | {delete: None})
            assert {row["id"]: row for row in draft.to_arrow().to_pylist()} == self.merge_draft()
        if publish:
            self.record_publish(mldpfs.publish(DATASET), self.merge_draft())
            self.draft = {}

    @precondition(lambda self: self.list_live())
    @rule(choice=version_choices)
    def archive_or_restore(self, choice):
        version = choose_version(self.list_live(), choice)
        change, version.status = (
            (mldpfs.archive, "archived") if version.status == "published" else (mldpfs.restore, "published")
        )
        assert change(version.ref) == [version.ref]

    @precondition(lambda self: len(self.list_live(DATASET)) > 1)
    @rule(choice=version_choices, cascade=st.booleans())
    def purge(self, choice, cascade):
        version = choose_version(self.list_live(), choice)
        packages = [other for other in self.list_live(PACKAGE) if version.ref in other.pins]
        if packages and not cascade:
            with pytest.raises(InvalidArgument, match="pinned by"):
                mldpfs.purge(version.ref)
            return
        assert set(mldpfs.purge(version.ref, cascade=cascade)) == {other.ref for other in [version, *packages]}
        for purged in [version, *packages]:
            purged.status = "purged"

    @rule()
    def gc(self):
        mldpfs.gc()
        assert mldpfs.gc(dry_run=True).objects == 0
        self.check_everything()

    @precondition(lambda self: self.list_live(DATASET))
    @rule(key=st.sampled_from(KEYS))
    def erase(self, key):
        erasure = mldpfs.erase(DATASET, key)
        successors = {Ref.parse(old): Ref.parse(new) for old, new in erasure.successors.items()}
        self.erased.add(key)
        self.draft.pop(key, None)
        for old in self.list_live():
            assert old.ref in successors or key not in old.rows
            if old.ref in successors:
                pins = [successors.get(pin, pin) for pin in old.pins]
                new = replace(old, ref=successors[old.ref], rows=self.drop_erased(old.rows), pins=pins)
                versions, old.status = self.versions[old.ref.full_name], "purged"
                versions.insert(versions.index(old), self.record_first_read(new))
        assert not find_files_containing(key.encode())
        self.check_everything()

    @precondition(lambda self: self.list_live(DATASET))
    @rule()
    def set_or_lift_terms(self):
        self.restricted = not self.restricted
        mldpfs.terms(DATASET, purposes=["research"] * self.restricted)

    @invariant()
    def check_names_resolve_under_terms(self):
        for name in NAMES:
            if (newest := self.get_newest(name)) is None or self.restricted:
                with pytest.raises(NotPermitted if newest else NotFound):
                    mldpfs.open(name, purpose="ads")
            if newest is not None:
                assert mldpfs.open(name, purpose=None if self.restricted else "ads").ref == newest.ref

    def check_everything(self):
        """Compare every version with the model, bypassing the cache so that the bytes come from the store."""
        for version in itertools.chain(*self.versions.values()):
            if version.status == "purged":
                with pytest.raises(NotPermitted):
                    mldpfs.open(version.ref)
                continue
            dataset = mldpfs.open(version.ref, cache_dir=self.directory / "no-cache", cache_size=0)
            assert serialize_table(dataset.to_arrow()).tobytes() == version.first_read
            if dataset.key:
                assert {row["id"]: row for row in dataset.find("id", KEYS).to_pylist()} == version.rows
            if "n" in version.columns and version.rows:
                row = version.rows[max(version.rows)]
                assert dataset.find("n", row["n"]).to_pylist() == [row] == [dataset.get(row["id"])]


def choose_version(versions, number):
    return versions[-1 - number % len(versions)]


TestPlatform = Platform.TestCase
TestPlatform.settings = settings(max_examples=12, stateful_step_count=20)
