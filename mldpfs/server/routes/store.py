"""Routes for the store's own files: logs, and the objects that a live, permitted version references."""

import re
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Header, Path, Request, Response

from mldpfs.arrow.arrays import Bytes
from mldpfs.cache.disk import derive_cache_key
from mldpfs.cache.object_reader import ObjectReader
from mldpfs.errors import NotFound, NotPermitted
from mldpfs.server.http.ranges import make_range_response
from mldpfs.server.http.responses import JsonResponse
from mldpfs.server.routes.dependencies import ClientDependency, register_binary_route
from mldpfs.server.services.request_coalescer import RequestCoalescer
from mldpfs.server.services.version_registry import Grant, VersionRegistry
from mldpfs.spec.objects import ObjectId, compute_digest, make_corrupt_object_error
from mldpfs.spec.redaction import REDACTED_DIRECTORY, PackRedacted, redact_range
from mldpfs.store.http.client import STORE_ROUTE
from mldpfs.store.http.headers import REF_HEADER
from mldpfs.versions.log.log import LOGS_DIRECTORY

_LOG_NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.~-]{0,200}"
_LOG_DIRECTORY_PATTERN = re.compile(rf"{LOGS_DIRECTORY}(/{_LOG_NAME_PATTERN})?")
_ASYNC_RESPONSE_SECONDS = 0.4  # well below the read timeout of a shared-cache client

ObjectNameParameter = Annotated[str, Path(pattern=r"^[0-9a-f]{64}(-[0-9]{1,9})?$")]
RefHint = Annotated[str, Header(alias=REF_HEADER, description="The version being read. Saves a search of all others.")]


def create_router(registry: VersionRegistry, is_public: bool) -> APIRouter:
    """Return the store routes. `is_public` means that the server has no token."""
    router = APIRouter(tags=["store"])
    coalescer = RequestCoalescer()

    @register_binary_route(router, STORE_ROUTE + "/objects/{prefix}/{name}", name="read_object")
    async def read_object(
        request: Request, prefix: str, name: ObjectNameParameter, client: ClientDependency, ref: RefHint = ""
    ) -> Response:
        """Return an immutable object as it is stored. With `Prefer: respond-async`, 202 means not ready yet: retry."""

        def load_object() -> tuple[Bytes, bool]:
            grant = registry.authorize_object(name, ref, client)
            grant.check_complete()
            return _read_stored_bytes(registry.objects, grant.object_id), grant.has_terms

        timeout_seconds = _ASYNC_RESPONSE_SECONDS if "respond-async" in request.headers.get("Prefer", "") else None
        result = await coalescer.run((name, ref, client), load_object, timeout_seconds)
        if result is None:
            return Response(None, 202, {"Cache-Control": "no-store"})
        data, has_terms = result
        # `public` lets an intermediate cache serve the object without checking the token or the purpose.
        visibility = "public" if is_public and not has_terms else "private"
        headers = {"Cache-Control": f"{visibility}, max-age=31536000, immutable"}
        return _make_bytes_response(request, data, name, headers)

    @register_binary_route(router, f"{STORE_ROUTE}/{REDACTED_DIRECTORY}/{{name}}", name="read_redacted_pack")
    async def read_redacted_pack(
        request: Request, name: ObjectNameParameter, client: ClientDependency, ref: RefHint = ""
    ) -> Response:
        """Return a pack with zeros in place of the bytes that no live, permitted version lists."""

        def load_pack() -> tuple[Bytes, Grant]:
            grant = registry.authorize_object(name, ref, client)
            try:
                return _read_stored_bytes(registry.objects, grant.object_id), grant
            except PackRedacted:  # this server's store is another server
                return registry.objects.download_redacted(grant.object_id), grant

        data, grant = await coalescer.run(("redacted", name, ref, client), load_pack)
        etag = compute_digest(f"{name} {grant.byte_ranges}".encode())
        read_redacted = partial(redact_range, data, grant.byte_ranges)
        return make_range_response(request, len(data), etag, {"Cache-Control": "no-store"}, read_redacted)

    @router.get("/v1/permits/{name}", name="permit_object", status_code=204)
    async def authorize_object(name: ObjectNameParameter, client: ClientDependency, ref: RefHint = "") -> None:
        """Tell a caching proxy whether it may serve its copy of an object. This is audited as a read."""
        authorize = partial(registry.authorize_object, name, ref, client)
        try:
            grant = await coalescer.run(("permit", name, ref, client), authorize)
            grant.check_complete()  # the proxy may have cached the whole pack before a purge
        except NotFound as error:  # nginx treats any error status except 401 and 403 as a server failure
            raise NotPermitted(str(error)) from None

    @router.get(STORE_ROUTE, name="list_logs")
    def list_logs(directory: str) -> Response:
        """List `logs` or `logs/NAME`. Every other directory appears empty."""
        entries = registry.store.list_directory(directory) if _LOG_DIRECTORY_PATTERN.fullmatch(directory) else []
        return JsonResponse(
            [{"name": name, "size": size, "is_directory": is_directory} for name, size, is_directory in entries]
        )

    @register_binary_route(router, f"{STORE_ROUTE}/{LOGS_DIRECTORY}/{{name}}/{{number}}", name="read_log")
    def read_log(
        request: Request,
        name: Annotated[str, Path(pattern=f"^{_LOG_NAME_PATTERN}$")],
        number: Annotated[str, Path(pattern="^[0-9]{10}$")],
    ) -> Response:
        """Return one file of a log."""
        path = f"{LOGS_DIRECTORY}/{name}/{number}"
        size_bytes = registry.store.get_size(path)
        if size_bytes is None:
            raise NotFound(f"there is no {path}")
        data = registry.store.read(path, 0, size_bytes)
        return _make_bytes_response(request, data, compute_digest(data), {})

    return router


def _make_bytes_response(request: Request, data: Bytes, etag: str, headers: dict[str, str]) -> Response:
    return make_range_response(request, len(data), etag, headers, lambda start, stop: data[start:stop])


def _read_stored_bytes(objects: ObjectReader, object_id: ObjectId) -> Bytes:
    """Return an object's verified bytes without decompressing them.

    Unlike a reader, a server caches objects compressed: clients verify those bytes, and they are smaller.
    """
    if not object_id.is_compressed:
        return objects.read(object_id)

    def verify(data: Bytes) -> Bytes:
        if compute_digest(data) != object_id.digest:
            raise make_corrupt_object_error(object_id)
        return data

    download = partial(objects.read_range, object_id, 0, object_id.size, verify)
    if objects.store.get_local_path(object_id.path):
        return download()
    return objects.read_cached(derive_cache_key(object_id.digest, "stored"), download)
