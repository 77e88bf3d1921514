from pathlib import Path

import pytest

import mldpfs
from mldpfs.errors import InvalidArgument
from mldpfs.spec.refs import Ref, reject_url_password

PASSWORDS = [
    "XYZ",
    "ab/XYZ",
    "/XYZ/",
    "12/XYZ",
    "a@b/XYZ",
    "a#b?XYZ",
    "a::XYZ",
    "a://XYZ",
    "a\nXYZ",
    "[a]/XYZ",
    "é XYZ",
]


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize("prefix", ["s3://key", "https://me", "sftp://me@example", "simplecache::s3://key", "ftp://"])
def test_reference_with_password_is_rejected_without_printing_it(prefix, password):
    for suffix in ("/pets", "/ml/pets:labels@1", "", "/", "/bad name"):
        with pytest.raises(InvalidArgument) as raised:
            Ref.parse(f"{prefix}:{password}@host{suffix}")
        assert "XYZ" not in str(raised.value)


def test_password_is_rejected_in_store_setting_and_path():
    with pytest.raises(InvalidArgument, match="password"):
        mldpfs.open("pets", store="memory://key:ab/XYZ@bucket")
    with pytest.raises(InvalidArgument, match="password"):
        Ref.parse(Path("s3://key:ab/XYZ@bucket/pets"))


@pytest.mark.parametrize(
    "store",
    [
        "http://host:8642",
        "http://[::1]:8642",
        "sftp://me@host:22/ml",
        "s3://bucket/a:b/me@x",
        "/a:b/c@d",
        "file:///a:b@c",
    ],
)
def test_reference_without_password_is_accepted(store):
    assert Ref.parse(f"{store}/pets:labels@1") == Ref(store, "pets", "labels", (1,))


@pytest.mark.parametrize("url", ["http://host:8080/a@2x.png", "http://[::1]/a@2x.png", "zip://a.csv::s3://b/a@2.zip"])
def test_file_url_with_at_sign_is_accepted_until_it_has_a_password(url):
    reject_url_password(url)
    with pytest.raises(InvalidArgument, match="password"):
        reject_url_password("://me:a/b@".join(url.rsplit("://", 1)))


def test_long_reference_is_checked_for_a_password():
    """Without its guard, the search is quadratic and would exceed the test timeout."""
    store = "s3:/a" * 200_000
    assert Ref.parse(f"{store}/pets@1").name == "pets"
    with pytest.raises(InvalidArgument, match="password"):
        Ref.parse(f"s3://key:secret@{store}/pets")
