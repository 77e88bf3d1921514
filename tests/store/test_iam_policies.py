"""Runs the IAM policies of docs/stores.md on MinIO, as session policies of temporary credentials."""

import json
import re
from pathlib import Path

import botocore.session
import pytest

import mldpfs
from mldpfs.errors import AccessDenied
from mldpfs.store.factory import open_store
from tests.support.minio import ACCESS_KEY, REGION, SECRET_KEY

PAGE = Path(__file__).parents[2] / "docs/stores.md"
POLICIES = dict(re.findall(r"^```json (\w+)\n(.*?)^```$", PAGE.read_text(), re.M | re.S))


@pytest.fixture
def assume_role(minio, s3_store, tmp_path, monkeypatch):
    """Return a function that gives the settings of a user with a documented policy, less one action."""
    monkeypatch.setenv("MLDPFS_RETRY_SECONDS", "0.2")
    sts = botocore.session.Session().create_client(
        "sts", REGION, endpoint_url=minio.endpoint, aws_access_key_id=ACCESS_KEY, aws_secret_access_key=SECRET_KEY
    )

    def get_role_settings(role, removed_action=None):
        policy = json.loads(POLICIES[role].replace("BUCKET", minio.bucket).replace("PREFIX", s3_store.split("/")[-1]))
        for statement in policy["Statement"]:
            statement["Action"] = [action for action in statement["Action"] if action != removed_action]
        policy["Statement"] = [statement for statement in policy["Statement"] if statement["Action"]]
        arguments = {"RoleArn": "arn:minio:iam:::role/test", "RoleSessionName": role, "Policy": json.dumps(policy)}
        keys = sts.assume_role(**arguments)["Credentials"]
        options = {"key": keys["AccessKeyId"], "secret": keys["SecretAccessKey"], "token": keys["SessionToken"]}
        return {"storage_options": options, "cache_dir": tmp_path / keys["AccessKeyId"]}

    return get_role_settings


def test_reader_policy_allows_reading_only(s3_store, assume_role):
    mldpfs.write({"id": [1, 2]}, f"{s3_store}/t", key="id")
    reader = assume_role("reader")
    assert mldpfs.open(f"{s3_store}/t", **reader).to_arrow().to_pydict() == {"id": [1, 2]}
    assert [batch["id"].tolist() for batch in mldpfs.Stream(f"{s3_store}/t", **reader)] == [[1, 2]]
    with pytest.raises(AccessDenied):
        mldpfs.write({"id": [3]}, f"{s3_store}/t", append=True, **reader)


@pytest.mark.parametrize("action", ["s3:GetObject", "s3:ListBucket"])
def test_reader_needs_each_action(s3_store, assume_role, action):
    ref = mldpfs.write({"id": [1]}, f"{s3_store}/t")
    with pytest.raises(AccessDenied):
        mldpfs.open(ref, **assume_role("reader", action))


def test_publisher_policy_allows_publishing_but_not_deleting_objects(s3_store, assume_role, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/a.txt").write_text("a")
    publisher = assume_role("publisher")
    mldpfs.import_data(tmp_path / "source", f"{s3_store}/files", **publisher)
    mldpfs.write({"id": [1]}, f"{s3_store}/t", key="id", **publisher)
    ref = mldpfs.write({"id": [2]}, f"{s3_store}/t", append=True, **publisher)
    assert len(mldpfs.open(ref, **publisher)) == 2
    store = open_store(s3_store, publisher["storage_options"])
    assert store.list_directory("gc/claims") == []
    with pytest.raises(AccessDenied):
        store.delete("logs/t/0000000001")


def test_administrator_policy_allows_gc(s3_store, minio, assume_role):
    ref = mldpfs.write({"id": [1]}, f"{s3_store}/t", key="id")
    assert minio.list_sizes(f"{s3_store}/objects")
    administrator = assume_role("administrator")
    mldpfs.purge(ref, **administrator)
    mldpfs.gc(s3_store, **administrator)
    assert minio.list_sizes(f"{s3_store}/objects") == {}
