"""How the URL of an external file is split into a bucket and a key. No request is sent."""

import pytest

from mldpfs.external.reader import ExternalFileReader


@pytest.mark.parametrize(
    "bucket",
    [
        "raw",
        "arn:aws:s3:us-east-1:123456789012:accesspoint/raw",
        "arn:aws:s3-outposts:us-east-1:123456789012:outpost/op-1/accesspoint/raw",
    ],
)
def test_s3_url_is_split_into_bucket_and_key(bucket):
    url = f"s3://{bucket}/accesspoint/a.jpg"
    files = ExternalFileReader().get_remote_files(url)
    assert (files._bucket, files._get_key(url)) == (bucket, "accesspoint/a.jpg")
