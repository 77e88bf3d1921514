"""Parses S3 listings strictly: a response that is not a complete listing document never counts as an empty listing.

The fast client's XML is parsed here, because botocore's parser takes several times as long as the server does.
"""

from typing import Any, NamedTuple
from urllib.parse import unquote_plus
from xml.etree.ElementTree import ParseError, fromstring


class ListedObject(NamedTuple):
    """An object in a listing. `version_id` is empty unless versions were listed."""

    key: str
    size_bytes: int
    etag: str
    version_id: str


class ListingPage(NamedTuple):
    """One response of ListObjectsV2 or ListObjectVersions."""

    objects: list[ListedObject]  # in a listing of versions, only the latest versions
    prefixes: list[str]
    next_parameters: dict[str, str] | None  # the request parameters for the next page


def parse_listing(body: bytes) -> ListingPage:
    """Parse a ListObjectsV2 or ListObjectVersions response. Raise ConnectionError for any other body."""
    try:
        return _parse_document(body)
    except (ParseError, ValueError) as error:
        raise ConnectionError(f"the response is not an S3 listing: {error}; it starts with {body[:80]!r}") from None


def convert_botocore_listing(response: dict[str, Any]) -> ListingPage:
    """Convert a listing that botocore has parsed. Raise ConnectionError if the body was another document."""
    if "IsTruncated" not in response:
        raise ConnectionError("the response is not an S3 listing: it has no <IsTruncated>")
    entries = response.get("Contents", []) + [entry for entry in response.get("Versions", []) if entry["IsLatest"]]
    objects = [
        ListedObject(entry["Key"], entry["Size"], entry.get("ETag", ""), entry.get("VersionId", ""))
        for entry in entries
    ]
    prefixes = [entry["Prefix"] for entry in response.get("CommonPrefixes", [])]
    if not response["IsTruncated"]:
        return ListingPage(objects, prefixes, None)
    markers = (response.get(name, "") for name in ("NextContinuationToken", "NextKeyMarker", "NextVersionIdMarker"))
    return ListingPage(objects, prefixes, _build_next_parameters(*markers))


def _parse_document(body: bytes) -> ListingPage:
    """Parse the XML of a listing. Raise ParseError or ValueError for another document."""
    root = fromstring(body)
    root_name = root.tag.rpartition("}")[2]
    namespace = root.tag.removesuffix(root_name)

    def get_text(name: str, element: Any = root) -> str:
        return str(element.findtext(namespace + name, ""))

    if not root_name.startswith("List") or get_text("IsTruncated") not in ("true", "false"):
        raise ValueError(f"<{root_name}> has no <IsTruncated>")
    decode = unquote_plus if get_text("EncodingType") == "url" else str
    entries = root.findall(namespace + "Contents")
    entries += [entry for entry in root.findall(namespace + "Version") if get_text("IsLatest", entry) == "true"]
    objects = [
        ListedObject(
            decode(get_text("Key", entry)),
            int(get_text("Size", entry)),
            get_text("ETag", entry),
            get_text("VersionId", entry),
        )
        for entry in entries
    ]
    prefixes = [decode(get_text("Prefix", entry)) for entry in root.findall(namespace + "CommonPrefixes")]
    if get_text("IsTruncated") == "false":
        return ListingPage(objects, prefixes, None)
    markers = get_text("NextContinuationToken"), decode(get_text("NextKeyMarker")), get_text("NextVersionIdMarker")
    return ListingPage(objects, prefixes, _build_next_parameters(*markers))


def _build_next_parameters(token: str, key_marker: str, version_id_marker: str) -> dict[str, str]:
    """Return the request parameters for the page that follows a truncated one."""
    if token:
        return {"ContinuationToken": token}
    if key_marker:
        return {"KeyMarker": key_marker, "VersionIdMarker": version_id_marker}
    raise ConnectionError("the S3 listing is truncated and has no continuation token")
