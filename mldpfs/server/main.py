"""Server start-up: the token check, the listening socket and uvicorn's configuration."""

import socket
from collections.abc import Callable
from contextlib import suppress

from mldpfs.errors import InvalidArgument, MissingDependency
from mldpfs.store.http.headers import read_token
from mldpfs.versions.settings import Settings

try:
    import uvicorn

    from mldpfs.server.app import create_app
    from mldpfs.server.http.authentication import is_loopback
except ImportError as error:
    raise MissingDependency(f"the server needs {error.name}: pip install 'mldpfs[server]'") from error

MIN_TOKEN_LENGTH = 16
_KEEP_ALIVE_SECONDS = 75  # longer than nginx's, so that nginx closes idle connections first
_SHUTDOWN_TIMEOUT_SECONDS = 3
_BACKLOG = 4096


def run_server(
    host: str, port: int, timeout_seconds: float, settings: Settings, on_ready: Callable[[str], None]
) -> None:
    """Serve until SIGINT or SIGTERM. Call `on_ready` with the URL once the socket is listening."""
    server, listener, url = create_server(host, port, timeout_seconds, settings)
    with listener, suppress(KeyboardInterrupt):
        on_ready(url)
        server.run([listener])


def create_server(
    host: str, port: int, timeout_seconds: float, settings: Settings
) -> tuple[uvicorn.Server, socket.socket, str]:
    """Return a server that has not been started, its listening socket and its URL."""
    token = read_token(settings.token)
    if not is_loopback(host) and len(token) < MIN_TOKEN_LENGTH:
        raise InvalidArgument(
            f"`host={host!r}` is reachable from other machines, so it needs a token of {MIN_TOKEN_LENGTH} or more "
            "characters: export MLDPFS_TOKEN=$(openssl rand -hex 24), here and on the clients"
        )
    config = uvicorn.Config(
        create_app(settings, token, timeout_seconds),
        log_level="warning",
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise InvalidArgument(f"cannot listen: {error.strerror}: choose another `host=` or `port=`") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url_host = f"[{host}]" if is_ipv6 else host
    return uvicorn.Server(config), listener, f"http://{url_host}:{listener.getsockname()[1]}"
