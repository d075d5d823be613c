"""Admission control: reads a POST request's body within size and time limits, and bounds the request queue."""

import asyncio

import numpy as np
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from elip.search.server.errors import make_error_response

MAX_BODY_BYTES = 32_000_000
MAX_SEARCH_BODY_BYTES = 1_000_000
MAX_JSON_DELIMITERS = 250_000
"""Commas and opening brackets in a body. They bound the parsed objects, which take up to 30 times the body's size."""
MAX_PENDING_REQUESTS = 64
"""POST requests that have sent their body and wait for a response."""
MAX_UPLOAD_BYTES = 1_000_000_000
"""The total size of the bodies that are still being received."""
BODY_TIMEOUT_SECONDS = 10.0
MIN_UPLOAD_BYTES_PER_SECOND = 1000
RETRY_HEADERS = {"Retry-After": "1"}


class AdmissionMiddleware:
    """A request enters the queue only when its body is complete, so stalled uploads cannot fill the queue."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.pending_count = 0
        self.upload_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self.app(scope, receive, send)
        try:
            return await self._run_request(scope, receive, send)
        except ClientDisconnect:
            return None
        except HTTPException as error:
            response = make_error_response(error.status_code, error.detail, error.headers)
        except asyncio.CancelledError:  # uvicorn cancels a request only when the shutdown timeout expires
            response = make_error_response(503, "The server is shutting down.")
        return await response(scope, receive, send)

    async def _run_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self._read_body(scope, receive)
        _check_parsing_cost(scope["path"], body)
        if self.pending_count >= MAX_PENDING_REQUESTS:
            raise HTTPException(429, f"{MAX_PENDING_REQUESTS} requests are pending. Retry later.", RETRY_HEADERS)
        unread_messages: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_buffered() -> Message:
            return unread_messages.pop() if unread_messages else await receive()

        self.pending_count += 1
        try:
            await self.app(scope, receive_buffered, send)
        finally:
            self.pending_count -= 1

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        _check_body_size(int(Headers(scope=scope).get("content-length", 0)), MAX_BODY_BYTES)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + BODY_TIMEOUT_SECONDS
        body = bytearray()
        try:
            while True:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                chunk = message.get("body", b"")
                body += chunk
                self.upload_bytes += len(chunk)
                _check_body_size(len(body), MAX_BODY_BYTES)
                if not message.get("more_body"):
                    return bytes(body)
                if self.upload_bytes > MAX_UPLOAD_BYTES:
                    raise HTTPException(429, "Too many uploads are in progress. Retry later.", RETRY_HEADERS)
                # The extension is proportional to the chunk, so a client that trickles bytes also times out.
                deadline = min(deadline + len(chunk) / MIN_UPLOAD_BYTES_PER_SECOND, loop.time() + BODY_TIMEOUT_SECONDS)
        except TimeoutError as error:
            detail = f"The request body stalled for {BODY_TIMEOUT_SECONDS:g} s, after {len(body):,} bytes."
            raise HTTPException(408, detail, {"Connection": "close"}) from error
        finally:
            self.upload_bytes -= len(body)


def _check_body_size(size: int, max_size: int) -> None:
    if size > max_size:
        raise HTTPException(413, f"The request body must have at most {max_size:,} bytes.")


def _check_parsing_cost(path: str, body: bytes) -> None:
    if path == "/search":
        _check_body_size(len(body), MAX_SEARCH_BODY_BYTES)
    if len(body) > MAX_JSON_DELIMITERS and _count_delimiters(body) > MAX_JSON_DELIMITERS:
        raise HTTPException(
            413, f"The request body must have at most {MAX_JSON_DELIMITERS:,} commas and opening brackets."
        )


def _count_delimiters(body: bytes) -> int:
    characters = np.frombuffer(body, np.uint8)  # an order of magnitude faster than bytes.count
    return sum(int(np.count_nonzero(characters == delimiter)) for delimiter in b",[{")
