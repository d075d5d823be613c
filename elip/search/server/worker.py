"""The one thread that runs the model. Searches that arrive while it is busy are answered in one batch."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from elip.errors import ElipError, IndexStorageError
from elip.reranker import Reranker
from elip.search.catalog import HEADER
from elip.search.hits import Hit
from elip.search.index import Index, Search
from elip.search.server.errors import is_client_error
from elip.storage.paths import is_file

PAIRS_PER_BATCH = 2000
"""Searches share a batch until they have about this many candidates, so that none waits long for the others."""
PROBE_QUERY = "health check"

type Job = Search | Callable[[], Any]


class SearchResult(NamedTuple):
    hits: list[Hit]
    query_truncated: bool


class Worker:
    def __init__(self, source: str, model: str | None, loading: dict[str, Any]) -> None:
        """`source` is an index or a model. `model` replaces an index's own."""
        self._open = partial(Index.open, source, model, **loading)
        has_index = is_file(Path(source, HEADER))
        if model and not has_index:
            raise ElipError(f"--model goes with an index, and {source} is none. Leave it out, or check the path.")
        self._source = self._open() if has_index else Reranker.load(source, **loading)
        self._recovery_job: Job | None = None
        """Set by a server error. The server is unhealthy until this job runs without one."""
        self._jobs: deque[tuple[Job, Future[Any]]] = deque()
        self._has_jobs = threading.Condition()
        threading.Thread(target=self._serve, name="elip-model", daemon=True).start()

    @property
    def index(self) -> Index | None:
        return self._source if isinstance(self._source, Index) else None

    @property
    def model(self) -> Reranker:
        return self._source.model if isinstance(self._source, Index) else self._source

    def require_index(self) -> Index:
        if self.index is None:
            raise ElipError("This server has a model and no index, so it only re-ranks images that a request holds.")
        return self.index

    def submit(self, job: Job) -> Future[Any]:
        future: Future[Any] = Future()
        with self._has_jobs:
            self._jobs.append((job, future))
            self._has_jobs.notify()
        return future

    def wait_for_reload(self) -> None:
        """Blocks until `index` and `model` are current. It waits for the queue only if they are outdated."""
        if self.index is not None and self.index.is_outdated():
            self.submit(lambda: None).result()

    def check_health(self) -> None:
        """Raises the server error that a request would get now. It waits for the queue only after such an error."""
        if self.index is not None:
            len(self.index)
        # A load balancer sends an unhealthy server no requests, so the check itself must detect the recovery.
        if (job := self._recovery_job) is not None:
            error = self.submit(job).exception()
            if error is not None and not is_client_error(error):
                raise error
            if self._recovery_job is job:
                self._recovery_job = None

    def _serve(self) -> None:
        while True:
            if batch := [(job, future) for job, future in self._next_batch() if future.set_running_or_notify_cancel()]:
                try:
                    self._reload_if_outdated()
                except Exception as error:
                    for _, future in batch:
                        self._fail_job(future, error, self._run_probe)
                else:
                    self._run_batch(batch)

    def _next_batch(self) -> list[tuple[Job, Future[Any]]]:
        """The searches at the head of the queue, or one job of another kind."""
        with self._has_jobs:
            self._has_jobs.wait_for(lambda: self._jobs)
            batch, pairs = [], 0
            while self._jobs and isinstance(search := self._jobs[0][0], Search) and pairs < PAIRS_PER_BATCH:
                pairs += search.top_k or max(search.limit, self.model.settings.top_k)
                batch.append(self._jobs.popleft())
            return batch or [self._jobs.popleft()]

    def _reload_if_outdated(self) -> None:
        try:
            if self.index is not None and self.index.is_outdated():
                self._source = self._open()
        except ElipError as error:
            raise IndexStorageError(f"Cannot load the index: {error}") from error

    def _run_batch(self, batch: list[tuple[Any, Future[Any]]]) -> None:
        jobs, futures = zip(*batch, strict=True)
        try:
            results = self._run_searches(jobs) if isinstance(jobs[0], Search) else [jobs[0]()]
        except Exception as error:
            if len(batch) == 1:
                # Only the same job is sure to read the corrupt record again. Any other error may be specific to one
                # request, such as running out of memory, and must not keep the server unhealthy.
                self._fail_job(futures[0], error, jobs[0] if isinstance(error, IndexStorageError) else self._run_probe)
                return
            for each in batch:  # one bad search must not fail the others
                self._run_batch([each])
            return
        for future, result in zip(futures, results, strict=True):
            future.set_result(result)

    def _run_searches(self, searches: Sequence[Search]) -> list[SearchResult]:
        hits = self.require_index().answer(searches)
        is_truncated = self.model.backbone.cuts_short([search.query for search in searches])
        return list(map(SearchResult, hits, is_truncated.tolist(), strict=True))

    def _fail_job(self, future: Future[Any], error: Exception, recovery_job: Job) -> None:
        if not is_client_error(error):
            self._recovery_job = recovery_job
        future.set_exception(error)

    def _run_probe(self) -> None:
        self.model.score(PROBE_QUERY, Image.new("RGB", (64, 64)))
        if self.index is not None:
            self._run_searches([Search(PROBE_QUERY)])
