"""The HTTP server, with the connection timeouts and the connection limit that uvicorn lacks."""

import asyncio
import functools
import logging
import socket
import sys
from typing import cast, override
lazy import resource

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from elip.runtime.progress import log

STALL_TIMEOUT_SECONDS = 10.0
"""The time that a client has to send a request's headers, or to read more of a response."""
KEEP_ALIVE_TIMEOUT_SECONDS = 5
SHUTDOWN_TIMEOUT_SECONDS = 20
"""Less than the 30 s after which Kubernetes and Slurm follow SIGTERM with SIGKILL."""
MAX_CONNECTIONS = 4096
ACCEPT_BATCH_SIZE = 4
LISTEN_BACKLOG = 2048


def get_connection_limit() -> int:
    """Leaves half of the process's file descriptors for the index and the images."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor_limit == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(descriptor_limit // 2, MAX_CONNECTIONS)


class TimeoutProtocol(H11Protocol):
    """Closes a connection whose client stalls, and at the connection limit, the one that has been idle longest.

    uvicorn's keep-alive timer runs only between a response and the client's next byte.
    """

    _stall_timer: asyncio.TimerHandle | None = None
    _unsent_bytes = 0
    _last_read_time = 0.0

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_read_time = self.loop.time()
        self._restart_stall_timer()
        if len(self.connections) > (limit := get_connection_limit()):
            _warn_of_connection_limit(limit)
            self._evict_connection()

    @override
    def data_received(self, data: bytes) -> None:
        self._last_read_time = self.loop.time()
        super().data_received(data)

    @override
    def on_response_complete(self) -> None:
        self._restart_stall_timer()
        super().on_response_complete()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        super().connection_lost(exc)

    def _has_active_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_waiting_for_client(self) -> bool:
        return not self._has_active_request() or self.cycle.more_body or self.flow.write_paused

    def _restart_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        self._unsent_bytes = self.transport.get_write_buffer_size()
        self._stall_timer = self.loop.call_later(STALL_TIMEOUT_SECONDS, self._abort_if_stalled)

    def _abort_if_stalled(self) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        # An active request is not stalled: AdmissionMiddleware times its body, and the model may take any time.
        is_stalled = unsent_bytes == self._unsent_bytes if unsent_bytes else not self._has_active_request()
        if is_stalled:
            self.transport.abort()  # close() would wait for the client to read the write buffer
        else:
            self._restart_stall_timer()

    def _evict_connection(self) -> None:
        """If every other connection waits for the server, this closes the new connection itself."""
        connections = cast(set[TimeoutProtocol], self.connections)
        candidates = filter(TimeoutProtocol._is_waiting_for_client, connections)
        evicted = min(candidates, key=lambda connection: connection._last_read_time)
        connections.discard(evicted)
        evicted.transport.abort()


@functools.cache
def _warn_of_connection_limit(limit: int) -> None:
    """Cached, so that it logs once and not for every connection."""
    log.warning(f"Reached the limit of {limit} connections, so idle ones are closed early. `ulimit -n` raises it.")


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            loop="asyncio",
            http=TimeoutProtocol,
            ws="none",
            backlog=ACCEPT_BATCH_SIZE,
            timeout_keep_alive=KEEP_ALIVE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
            log_level=logging.WARNING,
            server_header=False,
        )
        super().__init__(config)

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio uses `backlog` both for listen() and as the number of connections to accept in one iteration. A large
        # batch exhausts the file descriptors before TimeoutProtocol sees it, so only the kernel's queue is enlarged.
        for listener in sockets or ():
            listener.listen(LISTEN_BACKLOG)
