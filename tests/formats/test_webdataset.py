"""WebDataset archives, compared with the webdataset package, tarfile and the tar program."""

import io
import subprocess
import tarfile
from contextlib import suppress

import pyarrow as pa
import pytest

import mldpfs
from mldpfs.errors import BadData
from mldpfs.formats.input_file import InputFile
from mldpfs.formats.webdataset import tar
from mldpfs.spec.path_encoding import decode_path
from tests.formats.helpers import read_table, save_file, write_table

MEMBERS = [("a/1.JPG", b"\xff" * 600), ("a/1.cls", b"3\n"), ("a/2.jpg", b""), ("é" * 80 + ".seg.png", b"x")]


def build_tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def read_with_webdataset(path):
    webdataset = pytest.importorskip("webdataset")
    samples = webdataset.WebDataset([str(path)], shardshuffle=False)
    return [
        {name: value for name, value in sample.items() if name not in ("__url__", "__local_path__")}
        for sample in samples
    ]


def list_members(path):
    return list(tar.iter_members(InputFile(str(path))))


def to_samples(table):
    return [{name: cell for name, cell in row.items() if cell is not None} for row in table.to_pylist()]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.tar", "w"), ("a.tgz", "w:gz"), ("a.tar.xz", "w:xz"), ("a.tar.bz2", "w:bz2"), ("a.tar", "w:gz")],
)
def test_samples_match_the_webdataset_package(tmp_path, caplog, name, mode):
    path = save_file(tmp_path, name, build_tar([("LICENSE", b"x"), *MEMBERS], mode))
    assert to_samples(read_table(path)) == read_with_webdataset(path)
    assert "'LICENSE'" in caplog.text
    assert read_table(path, types={"cls": "int"})["cls"].to_pylist() == [3, None, None]


@pytest.mark.parametrize("name", ["webdataset/sample.tgz", "webdataset/mpdata.tar"])
def test_webdataset_sample_archives_round_trip(shared_data, tmp_path, name):
    table = mldpfs.open(mldpfs.import_data(shared_data / name, "shards")).to_arrow()
    assert to_samples(table) == read_with_webdataset(shared_data / name) and len(table) >= 90
    mldpfs.export("shards", tmp_path / "out.tar")
    assert read_with_webdataset(tmp_path / "out.tar") == read_with_webdataset(shared_data / name)


@pytest.mark.parametrize("length", [0, 100, 700, 1536, 1600, 2560])
def test_truncation_is_detected(tmp_path, length):
    with pytest.raises(BadData, match="a.tar.*truncated"):
        read_table(save_file(tmp_path, "a.tar", build_tar(MEMBERS)[:length]))


@pytest.mark.parametrize("format", ["ustar", "gnu", "pax", "v7"])
def test_tar_formats_match_tarfile(tmp_path, format):
    long_names = ["d" * 90 + "/" + "é" * 40 + ".bin"] * (format != "v7") + ["n" * 200 + ".bin"] * (
        format in ("gnu", "pax")
    )
    for size, name in enumerate(["empty.bin", "not-utf8-\udcff.bin", *long_names]):
        save_file(tmp_path, f"in/{name}", b"x" * 511 * size)
    (tmp_path / "in/link.bin").symlink_to("t" * (200 if format in ("gnu", "pax") else 9))
    subprocess.run(["tar", f"--format={format}", "-cf", "a.tar", "in"], cwd=tmp_path, check=True)
    with tarfile.open(tmp_path / "a.tar") as archive:
        expected = [
            (member.name, archive.extractfile(member).read() if member.isreg() else None)
            for member in archive
            if not member.isdir()
        ]
    assert [(decode_path(name), data) for name, data in list_members(tmp_path / "a.tar")] == expected
    assert len(expected) == 3 + len(long_names)


def test_header_bit_flip_is_detected_or_harmless(tmp_path):
    archive_bytes = build_tar(MEMBERS[3:])  # an extended header, its records, and the member's own
    for offset in range(0, 1536, 3):
        path = save_file(
            tmp_path, "a.tar", archive_bytes[:offset] + bytes([archive_bytes[offset] ^ 1]) + archive_bytes[offset + 1 :]
        )
        with suppress(BadData):
            assert [data for _, data in list_members(path)] == [b"x"] and (
                512 <= offset < 1024 or offset % 512 in (154, 155)
            )


@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_sparse_member_is_rejected(tmp_path, format):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(1 << 20)
    subprocess.run(["tar", f"--format={format}", "--sparse", "-cf", "a.tar", "a.bin"], cwd=tmp_path, check=True)
    with pytest.raises(BadData, match="sparse"):
        read_table(tmp_path / "a.tar")


def test_corruption_is_detected(tmp_path):
    archive_bytes, gzip_bytes = build_tar(MEMBERS), build_tar(MEMBERS, "w:gz")
    cases = {
        "header.tar": (archive_bytes[:1540] + b"?" + archive_bytes[1541:], "'a/1.JPG'"),
        "joined.tar": (archive_bytes * 2, "data follows"),
        "twice.tar": (build_tar(MEMBERS[:1] * 2), "twice"),
        "sum.tgz": (gzip_bytes[:-6] + b"??" + gzip_bytes[-4:], "malformed"),
    }
    for name, (content, message) in cases.items():
        with pytest.raises(BadData, match=f"{name}.*{message}"):
            read_table(save_file(tmp_path, name, content))


def test_export_of_a_table_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("mldpfs.formats.write.SHARD_BYTES", 1)
    table = pa.table({"jpg": [b"\xff", None, b""], "cls": [1, 2, 3], "json": [{"a": [1]}] * 3})
    samples = [sample for path in write_table(table, "webdataset", tmp_path) for sample in read_with_webdataset(path)]
    assert len(list(tmp_path.iterdir())) == 3
    assert samples[0] == {"__key__": "000000000", "jpg": b"\xff", "cls": b"1", "json": b'{"a":[1]}'}
    assert [(sample["__key__"][-1], sample.get("jpg")) for sample in samples[1:]] == [("1", None), ("2", b"")]


def test_export_of_files_keeps_their_extensions(tmp_path):
    save_file(tmp_path, "pets/cat/a.b.JPG", b"meow")
    mldpfs.export(mldpfs.import_data(tmp_path / "pets", "pets", pattern="{label}/*"), tmp_path / "out.tar")
    (sample,) = read_with_webdataset(tmp_path / "out.tar")
    assert (sample["jpg"], sample["label"], sample["path"]) == (b"meow", b"cat", b"cat/a.b.JPG")


@pytest.mark.parametrize(
    "columns",
    [
        {"__key__": ["../up"], "a": [1]},
        {"__key__": ["/root"], "a": [1]},
        {"__key__": ["a.b"], "a": [1]},
        {"__key__": ["a", "a"], "a": [1, 2]},
        {"/../../up": [1]},
        {"a": [1], "A": [1]},
        {"a": [1, None]},
    ],
)
def test_export_rejects_unsafe_names_and_empty_samples(tmp_path, columns):
    with pytest.raises(BadData, match="key|rename"):
        write_table(pa.table(columns), "webdataset", tmp_path / "out")
    assert not list(tmp_path.iterdir())
