"""Mutual authentication of an mldpfs client and server. The token itself is never sent.

Each request carries a random challenge. A server's 401 response proves that it has the token, and gives its time. From
then on the client signs each request. A host that relays the challenge to the real server therefore obtains only
signatures, each valid for one resource, one server URL and `MAX_SIGNATURE_AGE_SECONDS`.
"""

import hmac
import json
import re
import time
from collections.abc import Collection, Mapping
from urllib.parse import quote, unquote

from mldpfs.store.http.headers import AUTHOR_HEADER, PURPOSE_HEADER

CHALLENGE_HEADER = "Mldpfs-Challenge"
SIGNATURE_SCHEME = "Mldpfs-Signature"
MAX_SIGNATURE_AGE_SECONDS = 300

_PROOF = re.compile(r'time="([0-9]{1,12})", proof="([0-9a-f]{64})"')
_SIGNATURE = re.compile(SIGNATURE_SCHEME + r' server="([!#-~]*)", time="([0-9]{1,12})", signature="([0-9a-f]{64})"')
# nginx authorizes a request for an object with a subrequest to /v1/permits, so both routes have one signature.
_OBJECT_ROUTE = re.compile(r"^/v1/store/objects/[0-9a-f]{2}/")


def create_proof(token: str, challenge: str) -> str:
    """Return the `WWW-Authenticate` parameters that answer `challenge`."""
    server_time = int(time.time())
    return f'time="{server_time}", proof="{_compute_hmac(token, "proof", challenge, server_time)}"'


def verify_proof(token: str, challenge: str, www_authenticate: str) -> int | None:
    """Return the server's Unix time, or None unless the header proves that the server has `token`."""
    match = _PROOF.search(www_authenticate)
    if match and hmac.compare_digest(match[2], _compute_hmac(token, "proof", challenge, int(match[1]))):
        return int(match[1])
    return None


def sign_request(token: str, server_url: str, route: str, headers: Mapping[str, str], server_time: int) -> str:
    """Return the `Authorization` header for a GET or HEAD of `route`, a percent-encoded path and query."""
    signature = _compute_signature(token, server_url, route, headers, server_time)
    return f'{SIGNATURE_SCHEME} server="{quote(server_url)}", time="{server_time}", signature="{signature}"'


def verify_request(token: str, route: str, headers: Mapping[str, str], server_urls: Collection[str]) -> bool:
    """Return whether the request has a current signature for one of `server_urls`, or for any URL if it is empty."""
    if not (match := _SIGNATURE.fullmatch(headers.get("Authorization", ""))):
        return False
    server_url, signed_time = unquote(match[1]), int(match[2])
    return (
        abs(time.time() - signed_time) <= MAX_SIGNATURE_AGE_SECONDS
        and (not server_urls or server_url in server_urls)
        and hmac.compare_digest(match[3], _compute_signature(token, server_url, route, headers, signed_time))
    )


def _compute_signature(token: str, server_url: str, route: str, headers: Mapping[str, str], signed_time: int) -> str:
    """Return the HMAC of a request's server URL, resource, audit headers and time."""
    path, _, query = route.partition("?")
    resource = _OBJECT_ROUTE.sub("/v1/permits/", unquote(path)), unquote(query)
    audit_fields = [headers.get(name, "") for name in (AUTHOR_HEADER, PURPOSE_HEADER)]
    return _compute_hmac(token, "request", server_url, resource, audit_fields, signed_time)


def _compute_hmac(token: str, *fields: object) -> str:
    """Return the hexadecimal HMAC-SHA256 of `fields`, encoded as a JSON array."""
    return hmac.new(token.encode(), json.dumps(fields).encode(), "sha256").hexdigest()
