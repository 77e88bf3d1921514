"""Authentication of requests by signature, bearer token or session cookie."""

import hmac
import ipaddress
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from mldpfs.runtime.environment import read_list_variable
from mldpfs.server.http.errors import make_error_response
from mldpfs.store.http.client import validate_server_url
from mldpfs.store.http.signing import CHALLENGE_HEADER, create_proof, verify_request

SESSION_COOKIE = "mldpfs_session"

# These paths and the page's static files contain no data, so they need no token.
_PUBLIC_PATHS = ("/", "/health")
_STATIC_PREFIX = "/page/"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def derive_session_id(token: str) -> str:
    """Return the cookie value that a browser stores instead of `token`."""
    return hmac.new(token.encode(), b"session", "sha256").hexdigest()


class AuthenticationMiddleware:
    """Rejects cross-site requests, and requests without proof of the token. With no token, allows only loopback."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token
        self._session_id = derive_session_id(token)
        self._server_urls = [validate_server_url(url) for url in read_list_variable("MLDPFS_SERVER_URLS")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error_response = self._authenticate(Request(scope)) if scope["type"] == "http" else None
        handler = error_response or self._app
        await handler(scope, receive, send)

    def _authenticate(self, request: Request) -> Response | None:
        """Return the error response for `request`, or None if it is allowed."""
        path = request.scope["path"]
        if path in _PUBLIC_PATHS or path.startswith(_STATIC_PREFIX):
            return None
        if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            return make_error_response(403, "NotPermitted", "pages of other sites may not read from this server")
        if not self._token:
            if _is_local_request(request):
                return None
            message = "without a token this server responds only to localhost: set MLDPFS_TOKEN on the server"
            return make_error_response(403, "NotPermitted", message)
        if self._has_valid_signature(request) or self._has_valid_token_or_cookie(request):
            return None
        return self._make_unauthorized_response(request)

    def _has_valid_signature(self, request: Request) -> bool:
        if request.method not in ("GET", "HEAD"):
            return False
        # A client signs the route without its URL's path. If no proxy removed that prefix, the request gets a 404.
        path = request.scope["path"]
        api_path = "".join(path.partition("/v1/")[1:]) or path
        route = f"{quote(api_path)}?{request.scope['query_string'].decode('latin-1')}"
        return verify_request(self._token, route, request.headers, self._server_urls)

    def _has_valid_token_or_cookie(self, request: Request) -> bool:
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return hmac.compare_digest(credentials.encode(), self._token.encode())
        return hmac.compare_digest(request.cookies.get(SESSION_COOKIE, "").encode(), self._session_id.encode())

    def _make_unauthorized_response(self, request: Request) -> Response:
        """Return a 401 response, with proof that the server has the token if the client sent a challenge."""
        message = "the server's token is missing or wrong: set MLDPFS_TOKEN, or send `Authorization: Bearer TOKEN`"
        if self._server_urls:
            message += "; mldpfs clients must use a URL in the server's MLDPFS_SERVER_URLS"
        challenge = request.headers.get(CHALLENGE_HEADER)
        www_authenticate = f"Bearer {create_proof(self._token, challenge)}" if challenge else "Bearer"
        return make_error_response(401, "AccessDenied", message, {"WWW-Authenticate": www_authenticate})


def _is_local_request(request: Request) -> bool:
    """Return whether both the Host header and the client's address are loopback.

    The Host check prevents DNS rebinding. Behind a local proxy, uvicorn takes the address from X-Forwarded-For.
    """
    host = request.headers.get("Host", "localhost")
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(hostname) and request.client is not None and is_loopback(request.client.host)
