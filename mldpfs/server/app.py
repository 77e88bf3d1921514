"""The ASGI application: the routers, wrapped in the middleware.

Each route has an explicit `name`, which is public: it is the OpenAPI operation id and the Prometheus `route` label.
"""

from importlib.metadata import version
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp

from mldpfs.server.http.authentication import SESSION_COOKIE, AuthenticationMiddleware, derive_session_id
from mldpfs.server.http.errors import ErrorBody, register_error_handlers
from mldpfs.server.http.metrics import Metrics, MetricsMiddleware
from mldpfs.server.http.responses import JsonResponse
from mldpfs.server.http.security_headers import SecurityHeadersMiddleware
from mldpfs.server.http.timeout import TimeoutMiddleware
from mldpfs.server.routes import datasets, rows, store
from mldpfs.server.services.version_registry import VersionRegistry
from mldpfs.versions.settings import Settings

_PAGE_DIRECTORY = Path(__file__).with_name("page")


def create_app(settings: Settings, token: str, timeout_seconds: float) -> ASGIApp:
    """Return the application for the store in `settings`. With an empty `token`, it serves loopback clients only."""
    registry = VersionRegistry(settings, timeout_seconds)
    metrics = Metrics(registry.objects)
    app = FastAPI(
        title="mldpfs",
        version=version("mldpfs"),
        description="Read-only access to one store. A `ref` is `NAME[:PART][@VERSION]`.",
        docs_url=None,  # both of FastAPI's viewers load scripts from other sites
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=JsonResponse,
        generate_unique_id_function=lambda route: route.name,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )
    app.state.registry = registry
    register_error_handlers(app)
    bearer_scheme = Depends(HTTPBearer(auto_error=False))  # for OpenAPI only: the middleware checks the token
    for router in (store.create_router(registry, is_public=not token), datasets.router, rows.router):
        app.include_router(router, dependencies=[bearer_scheme])
    app.include_router(_create_server_router(registry, metrics, token))
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY), "page")
    # Not `add_middleware`: that would be inside the handler of unexpected errors, and miss its responses.
    protected_app = AuthenticationMiddleware(TimeoutMiddleware(app, timeout_seconds), token)
    return MetricsMiddleware(SecurityHeadersMiddleware(protected_app), metrics)


def _create_server_router(registry: VersionRegistry, metrics: Metrics, token: str) -> APIRouter:
    """Return the routes that concern the server itself, not a dataset."""
    router = APIRouter(tags=["server"])

    @router.get("/", name="page", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(_PAGE_DIRECTORY / "index.html")

    @router.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        """Needs no token, and does not contact the store: a warm cache is most useful when the store is down."""
        return {"status": "ok"}

    @router.get("/metrics", name="prometheus", response_class=Response)
    def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/server", name="about")
    async def get_server_info() -> dict[str, str | bool]:
        return {"store": registry.store.url, "needs_token": bool(token)}

    @router.post("/v1/session", name="sign_in", status_code=204)
    async def sign_in(request: Request, response: Response) -> None:
        """Exchange the token for a cookie, so that a browser can follow links and show images."""
        is_https = request.url.scheme == "https"
        response.set_cookie(SESSION_COOKIE, derive_session_id(token), secure=is_https, httponly=True, samesite="strict")

    return router
