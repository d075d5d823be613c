"""Access control for every request: the Host header, and the API key or, without one, the proxy headers."""

import hmac
import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from elip.search.server.errors import make_error_response

PUBLIC_PATHS = ("/", "/health", "/docs", "/openapi.json")
PUBLIC_FOLDERS = ("/static/", "/static-offline-docs/")
"""Neither these nor the paths above tell anything about the index, so they need no key."""
PROXY_HEADERS = frozenset(
    {
        "cdn-loop",
        "cf-connecting-ip",
        "client-ip",
        "fastly-client-ip",
        "true-client-ip",
        "via",
        "x-client-ip",
        "x-cluster-client-ip",
        "x-real-ip",
    }
)
PROXY_HEADER_PREFIXES = ("forwarded", "x-forwarded", "x-original-", "x-envoy-", "tailscale-")
HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
}


def is_loopback(host: str) -> bool:
    return host.lower() == "localhost" or (_is_address(host) and ipaddress.ip_address(host).is_loopback)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _is_proxy_header(name: str) -> bool:
    return name in PROXY_HEADERS or name.startswith(PROXY_HEADER_PREFIXES)


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, allowed_hosts: Iterable[str]) -> None:
        self.app, self.api_key = app, api_key
        self.names = {name.lower() for name in ("localhost", *allowed_hosts, *[socket.gethostname()] * bool(api_key))}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if refusal := self._refusal(scope):
            return await refusal(scope, receive, send_with_headers)
        return await self.app(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers, path = Headers(scope=scope), scope["path"]
        # A proxy or a tunnel connects from the loopback address, on behalf of clients that may be anywhere.
        if not self.api_key and (proxy_header := next(filter(_is_proxy_header, headers), None)):
            detail = f"The header {proxy_header} indicates a proxy. Behind a proxy, the server needs ELIP_API_KEY."
            return make_error_response(403, detail)
        if not self._is_our_host(headers.get("host", "")):
            return make_error_response(400, "Unknown Host header. Add that name with --allowed-hosts.")
        if self.api_key and path not in PUBLIC_PATHS and not path.startswith(PUBLIC_FOLDERS):
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), self.api_key.encode()):
                detail = "Send the API key in the header 'Authorization: Bearer KEY'."
                return make_error_response(401, detail, {"WWW-Authenticate": "Bearer"})
        return None

    def _is_our_host(self, header: str) -> bool:
        """A web page can point its own name at this machine (DNS rebinding). A bare address cannot be such a name."""
        try:
            host = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        return host in self.names or _is_address(host)
