"""FastAPI dependencies and a decorator that the routers share."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Path, Query, Request, Response

from mldpfs.server.http.responses import BINARY_MEDIA_TYPE
from mldpfs.server.services.version_registry import ClientInfo, VersionRegistry
from mldpfs.store.http.headers import AUTHOR_HEADER, PURPOSE_HEADER

Handler = TypeVar("Handler", bound=Callable[..., Any])

_MAX_AUDIT_FIELD_LENGTH = 200


async def _get_client_info(
    request: Request, purpose: Annotated[str, Query(description=f"For the terms of use; or {PURPOSE_HEADER}.")] = ""
) -> ClientInfo:
    author = unquote(request.headers.get(AUTHOR_HEADER, ""))
    purpose = purpose or unquote(request.headers.get(PURPOSE_HEADER, ""))
    address = request.client.host if request.client else ""
    return ClientInfo(author[:_MAX_AUDIT_FIELD_LENGTH], address, purpose[:_MAX_AUDIT_FIELD_LENGTH])


async def _get_registry(request: Request) -> VersionRegistry:
    registry: VersionRegistry = request.app.state.registry
    return registry


ClientDependency = Annotated[ClientInfo, Depends(_get_client_info)]
RegistryDependency = Annotated[VersionRegistry, Depends(_get_registry)]
RefParameter = Annotated[str, Path(description="NAME[:PART][@VERSION]", examples=["pets@1.2.0"])]


def register_binary_route(router: APIRouter, path: str, name: str) -> Callable[[Handler], Handler]:
    """Return a decorator that registers a handler of binary content for both GET and HEAD."""

    def register(handler: Handler) -> Handler:
        responses: dict[int | str, dict[str, Any]] = {
            status: {"content": {BINARY_MEDIA_TYPE: {}}} for status in (200, 206)
        }
        router.get(path, name=name, response_class=Response, responses=responses)(handler)
        router.head(path, name=name, include_in_schema=False)(handler)
        return handler

    return register
