"""One store URL at two endpoints has two sets of drafts."""

from contextlib import closing

from mldpfs.drafts.change_table import ChangeTable
from mldpfs.drafts.database import open_database
from mldpfs.store.factory import open_store


def test_drafts_are_separate_by_endpoint_and_the_first_keeps_the_format_1_id(drafts, monkeypatch, tmp_path):
    url = f"s3://bucket/{tmp_path.name}"

    def register_key(port, key=None):
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{port}")  # no request is sent
        with closing(open_database(open_store(url), None)) as database:
            table = ChangeTable(database, "t")
            if key:
                table.register_key_column(key)
            return table.id, table.read_key_column()

    first, second = register_key(1, "staging_id"), register_key(2, "production_id")
    assert first == (f"{url}/t" if drafts == "postgres" else "t", "staging_id")
    assert [register_key(1), register_key(2)] == [first, second] and second[1] == "production_id"
