"""The routes, and running them."""

import asyncio
import signal
import socket
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.exceptions import FastAPIDeprecationWarning
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from elip.errors import ElipError, first_line
from elip.runtime.progress import log
from elip.search.index import Search
from elip.search.server.admission import AdmissionMiddleware
from elip.search.server.connections import HttpServer
from elip.search.server.documents import decode_inline_images
from elip.search.server.errors import add_error_handlers, log_server_error
from elip.search.server.guard import Guard, is_loopback
from elip.search.server.messages import RerankRequest, RerankResponse, SearchRequest, SearchResponse
from elip.search.server.reranking import get_model_name, rerank_documents
from elip.search.server.thumbnails import ThumbnailService
from elip.search.server.worker import Worker
from elip.text import printable

STATIC = Path(__file__).with_name("static")
PAGE_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; connect-src 'self'"
MIN_KEY_LENGTH = 16


def make_app(worker: Worker, api_key: str | None = None, allowed_hosts: Sequence[str] = ()) -> FastAPI:
    # The guard checks the key. This only lets the documentation page send one.
    security = [Depends(HTTPBearer(auto_error=False))] if api_key else []
    # fastapi_offline passes `docs_url` and `redoc_url`, which FastAPI deprecates. A user can do nothing about it.
    with warnings.catch_warnings(action="ignore", category=FastAPIDeprecationWarning):
        app = FastAPIOffline(
            title="elip", summary="Text-to-image search and re-ranking", redoc_url=None, dependencies=security
        )
    app.add_middleware(AdmissionMiddleware)
    app.add_middleware(Guard, api_key=api_key, allowed_hosts=allowed_hosts)
    add_error_handlers(app)
    app.mount("/static", StaticFiles(directory=STATIC))
    thumbnails = ThumbnailService()
    start_time = int(time.time())

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(STATIC / "index.html", headers={"Content-Security-Policy": PAGE_POLICY})

    @app.get("/health")
    def health(request: Request) -> dict[str, str]:
        """Status 200 if the server can answer requests, and otherwise 503."""
        try:
            worker.check_health()
        except Exception as error:
            log_server_error(request, error)
            # This route needs no API key, and the error's message may contain paths.
            raise HTTPException(503, "The index or the model is failing. The server's log has the cause.") from error
        return {"status": "ok"}

    @app.get("/about")
    def about(response: Response) -> dict[str, Any]:
        """The number of images, whether they are re-ranked and calibrated, and the columns that make good filters."""
        worker.wait_for_reload()
        index = worker.require_index()
        response.headers["Cache-Control"] = "no-store"
        abilities = {"reranks": index.model.reranks, "calibrated": index.model.calibration is not None}
        return {"images": len(index), "filters": index.choices(), **abilities}

    @app.get("/v1/models")
    def list_models() -> dict[str, Any]:
        """The served model, in the format of OpenAI and vLLM."""
        worker.wait_for_reload()
        model = {"id": get_model_name(worker.model), "object": "model", "created": start_time, "owned_by": "elip"}
        return {"object": "list", "data": [model]}

    @app.post("/search")
    async def search(request: SearchRequest) -> SearchResponse:
        """The best images of the index for a query."""
        hits, query_truncated = await asyncio.wrap_future(worker.submit(Search(**dict(request))))
        hits = [hit | {"path": hit["path"] and printable(hit["path"])} for hit in hits]
        return SearchResponse(hits=hits, query_truncated=query_truncated)

    @app.post("/rerank", response_model_exclude_none=True)
    @app.post("/v1/rerank", response_model_exclude_none=True)
    @app.post("/v2/rerank", response_model_exclude_none=True)
    async def rerank(request: RerankRequest) -> RerankResponse:
        """Orders images by how well they suit a query. Each is sent inline, or named by its id in the index."""
        inline_images = decode_inline_images(request.documents)
        future = worker.submit(lambda: rerank_documents(worker.model, worker.index, request, inline_images))
        return await asyncio.wrap_future(future)

    @app.get("/pictures/{size}", response_class=Response)
    async def picture(
        size: Literal["small", "large"], id: str, if_none_match: Annotated[str, Header()] = ""
    ) -> Response:
        """An indexed image as a JPEG of at most 360 or 1,600 pixels a side."""
        if worker.index is None:
            raise HTTPException(404, "This server has no index.")
        return await thumbnails.get_response(worker.index, id, size, if_none_match)

    return app


def serve(
    source: str,
    model: str | None,
    loading: dict[str, Any],
    host: str,
    port: int,
    api_key: str | None,
    allowed_hosts: Sequence[str],
) -> None:
    """Runs until SIGTERM or Ctrl-C. The requests in progress then have SHUTDOWN_TIMEOUT_SECONDS to finish."""
    if not (is_loopback(host) or api_key):
        raise ElipError(f"Anyone who reaches {host} could see the images. Set ELIP_API_KEY, or leave out --host.")
    if api_key and not (len(api_key) >= MIN_KEY_LENGTH and api_key.isascii() and api_key.split() == [api_key]):
        raise ElipError(f"The API key needs at least {MIN_KEY_LENGTH} ASCII characters, and no space.")
    try:  # before the model is loaded, so that a taken port shows at once
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ElipError(f"Cannot listen on {host}:{port}: {first_line(error)}. Check --host and --port.") from error
    with listener:
        # Connections inherit this. Without it, a response's body waits 40 ms for the acknowledgement of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = HttpServer(make_app(Worker(source, model, loading), api_key, [host, *allowed_hosts]))
        # uvicorn raises the signal again once it has answered its requests, and that is to be a clean end.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        shown = f"[{host}]" if ":" in host else host
        log.info(f"Serving {source} at http://{shown}:{listener.getsockname()[1]}/ with its API described at /docs")
        server.run([listener])
