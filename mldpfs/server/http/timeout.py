"""The timeout for the start of a response."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mldpfs.server.http.errors import translate_error
from mldpfs.server.limits import RequestTimeout


class TimeoutMiddleware:
    """Responds with 504 if the application has not started its response within `timeout_seconds`.

    The handler keeps running: a thread cannot be cancelled, and its work fills the cache for the client's retry.
    """

    def __init__(self, app: ASGIApp, timeout_seconds: float) -> None:
        self._app = app
        self._timeout_seconds = timeout_seconds
        self._tasks: set[asyncio.Future[None]] = set()  # the event loop has only weak references to tasks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_started = has_timed_out = False

        async def send_unless_timed_out(message: Message) -> None:
            nonlocal has_started
            if has_timed_out:
                raise asyncio.CancelledError
            has_started = True
            await send(message)

        task = asyncio.ensure_future(self._app(scope, receive, send_unless_timed_out))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        await asyncio.wait([task], timeout=self._timeout_seconds)
        if has_started or task.done():
            return await task
        has_timed_out = True
        error = RequestTimeout(
            f"the request exceeded this server's limit of {self._timeout_seconds:g} s: request less data, or retry"
        )
        return await translate_error(error)(scope, receive, send)
