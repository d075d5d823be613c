"""The server as its clients meet it: over HTTP on this machine, with real client libraries and a real browser."""

import base64
import http.client
import io
import json
import re
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from PIL import Image

from elip import Index, Reranker
from elip.runtime.progress import log
from tests.helpers import TEXTS, finish, picture, start, write_shop

pytest.importorskip("fastapi_offline", reason="needs the extra `serve`")

import httpx

from elip.search.server import admission, guard, thumbnails
from elip.search.server.app import make_app
from elip.search.server.worker import Worker
from tests.search.serving import serve_app, wait_until

KEY = "a-key-that-is-long-enough"


@contextmanager
def serving(source, **options):
    worker = Worker(str(source), None, {})
    with serve_app(make_app(worker, **options)) as client:
        client.worker = worker
        yield client


@pytest.fixture(scope="module")
def index(tmp_path_factory, run):
    folder = tmp_path_factory.mktemp("shop")
    return Index.build(write_shop(folder), folder / "index", run)


@pytest.fixture(scope="module")
def client(index):
    with serving(index.catalog.folder) as client:
        yield client


def in_base64(seed):
    picture(seed).save(content := io.BytesIO(), "PNG")
    return base64.b64encode(content.getvalue()).decode()


def data_url(seed):
    return f"data:image/png;base64,{in_base64(seed)}"


def image_part(seed):
    return {"type": "image_url", "image_url": {"url": data_url(seed)}}


def text_part(text):
    return {"type": "text", "text": text}


def rerank(client, documents, query="red", **options):
    body = {"query": query, "documents": documents, **options}
    return client.post("/rerank", json=body).raise_for_status().json()


def get_scores(response):
    """Returns the raw scores in the order of the documents."""
    return [result.get("score") for result in sorted(response["results"], key=lambda result: result["index"])]


def search(client, query, **options):
    return client.post("/search", json={"query": query, **options}).raise_for_status().json()["hits"]


def ids(hits):
    return [hit["id"] for hit in hits]


@contextmanager
def held_up(worker):
    """The model's thread is busy for as long as the block lasts."""
    release, began = threading.Event(), threading.Event()
    worker.submit(lambda: began.set() or release.wait(60))
    began.wait(60)
    try:
        yield
    finally:
        release.set()


def test_a_search_gives_what_python_gives(client, index):
    options = {"limit": 3, "where": {"colour": ["red", "blue"], "size": 38}}
    assert search(client, TEXTS[0], **options) == index.search(TEXTS[0], **options)
    assert search(client, "red", min_score=1) == []
    assert client.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_every_shape_of_document_is_scored(client, index, path):
    name = str(index.catalog.folder.parent / "3.png")
    vllm = {"content": [{"type": "image_url", "image_url": {"url": data_url(52)}}]}
    documents = [{"image": in_base64(50)}, data_url(51), vllm, name, {"image": data_url(53)}, {"id": name}]
    body = {"model": "any", "query": "red", "documents": documents, "return_documents": True}
    results = client.post(path, json=body).json()["results"]
    right = index.model.score("red", map(picture, [50, 51, 52, 3, 53, 3]))[0]
    assert {each["index"]: each["score"] for each in results} == pytest.approx(
        dict(enumerate(right.tolist())), abs=0.03
    )
    chances = [each["relevance_score"] for each in results]
    assert chances == sorted(chances, reverse=True)
    assert 0 < chances[-1] < chances[0] < 1
    assert next(each["document"] for each in results if each["index"] == 3) == {"text": name}


@pytest.mark.parametrize("kind", ["Client", "ClientV2"])
def test_coheres_client_reranks_with_a_model_alone(run, kind):
    cohere = pytest.importorskip("cohere")
    with serving(run, api_key=KEY) as client:
        theirs = getattr(cohere, kind)(api_key=KEY, base_url=str(client.base_url), httpx_client=client)
        answer = theirs.rerank(model="elip", query="red", documents=list(map(data_url, range(5))), top_n=3)
        assert (
            "no index" in client.post("/search", json={"query": "a"}, headers={"Authorization": f"Bearer {KEY}"}).text
        )
    right = Reranker.load(run).rank("red", map(picture, range(5)), top_k=3)
    assert [each.index for each in answer.results] == [each["index"] for each in right]


def test_no_url_is_fetched_and_no_path_is_opened(client, tmp_path):
    picture(0).save(path := tmp_path / "private.png")
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"
        for document in (url, {"image": url}, str(path), {"image": str(path)}, {"image": path.as_uri()}):
            assert client.post("/rerank", json={"query": "red", "documents": [document]}).status_code == 422
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
    assert client.get("/pictures/small", params={"id": str(path)}).status_code == 404


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/search", {"query": " "}, "Give some words"),
        ("/search", {"query": "a" * 10_001}, "at most 10000"),
        ("/search", {"query": "a", "limit": 1001}, "limit"),
        ("/search", {"query": "a", "filter": {}}, "filter"),
        ("/search", {"query": "a", "where": {"color": "red"}}, "no column 'color'"),
        ("/rerank", {"query": "a", "documents": ["x"] * 1001}, "1000"),
        ("/rerank", {"query": "a", "documents": [{"image": "AAAA"}] * 129}, "128 images"),
        ("/rerank", {"query": "a", "documents": [data_url(0), {"image": "AAAA"}]}, "Document 1: not an image"),
        ("/rerank", {"query": "a", "documents": [2**70]}, "64-bit"),
        ("/search", {"query": "a", "where": dict.fromkeys(map(str, range(101)))}, "at most 100 keys, got 101"),
        ("/search", {"query": "a", **dict.fromkeys(map(str, range(100)))}, "at most 100 keys, got 101"),
        ("/rerank", {"query": [image_part(0)], "documents": [data_url(0)]}, "does not search by image"),
        ("/rerank", {"query": {"content": 3}, "documents": [data_url(0)]}, "valid list"),
        ("/rerank", {"query": "a", "documents": [{"content": [image_part(0)] * 65}] * 2}, "128 images"),
        ("/rerank", {"query": "a", "documents": [{"url": "a.png"}]}, "expected one of the fields"),
        ("/rerank", {"query": "a", "documents": [data_url(0), "http://127.0.0.1/a.png"]}, "Document 1 is a URL"),
    ],
    ids=range(16),
)
def test_a_bad_request_is_refused_with_its_cause(client, path, body, message):
    response = client.post(path, json=body)
    assert (response.status_code, message in response.json()["detail"]) == (422, True), response.text


def test_a_large_body_is_refused_before_it_is_sent(client):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)
    length = str(admission.MAX_BODY_BYTES + 1)
    connection.request("POST", "/rerank", headers={"Content-Length": length, "Content-Type": "application/json"})
    assert (response := connection.getresponse()).status == 413
    assert "32,000,000 bytes" in json.load(response)["detail"]
    connection.close()


def test_waiting_searches_share_a_batch_and_a_full_queue_refuses(monkeypatch, client, index):
    worker, batches = client.worker, []
    answer = worker.index.answer
    monkeypatch.setattr(worker.index, "answer", lambda searches: batches.append(len(searches)) or answer(searches))
    monkeypatch.setattr(admission, "MAX_PENDING_REQUESTS", 4)
    for queries, statuses in (([*TEXTS, "red"], [200] * 4), ([*TEXTS, " "], [200, 200, 200, 422])):
        batches.clear()
        with ThreadPoolExecutor(4) as pool, held_up(worker):
            waiting = [pool.submit(client.post, "/search", json={"query": query}) for query in queries]
            wait_until(lambda: len(worker._jobs) == 4)
            assert client.post("/search", json={"query": "red"}).status_code == 429
            assert client.get("/health").status_code == 200
        assert (batches[0], [each.result().status_code for each in waiting]) == (4, statuses)
        assert [ids(each.result().json()["hits"]) for each in waiting[:3]] == [
            ids(index.search(text)) for text in TEXTS
        ]


def test_the_host_and_the_key_are_checked(elip, client, index):
    assert client.get("/health", headers={"Host": "rebound.example"}).status_code == 400
    assert client.get("/health", headers={"Host": "localhost:1"}).status_code == 200
    assert "ELIP_API_KEY" in elip("serve", index.catalog.folder, "--host", "0.0.0.0", fails=True)
    assert "at least 16" in elip("serve", index.catalog.folder, "--api-key", "short", fails=True)
    assert "Check --host and --port" in elip("serve", index.catalog.folder, "--port", client.base_url.port, fails=True)
    with serving(index.catalog.folder, api_key=KEY, allowed_hosts=["Shop.example"]) as locked:
        paths = [route.path for route in make_app(locked.worker).routes]
        for path in {*paths} - {*guard.PUBLIC_PATHS}:
            for key in ("", "Bearer wrong"):
                assert locked.get(path, headers={"Authorization": key}).status_code == 401
        assert locked.get("/about", headers={"Authorization": f"Bearer {KEY}", "Host": "shop.example"}).is_success
        assert locked.get("/about", headers={"Authorization": f"Bearer {KEY}", "Via": "1.1 proxy"}).is_success


def test_the_documentation_needs_no_other_host(client):
    addresses = re.findall(r'(?:src|href)="([^"]+)"', client.get("/docs").text)
    assert len(addresses) == 3
    assert all(address.startswith("/") and client.get(address).is_success for address in addresses)
    assert {"/search", "/v2/rerank"} <= client.get("/openapi.json").json()["paths"].keys()


def test_a_changed_index_is_picked_up_with_its_new_model(elip, tiny, run, photos, tmp_path):
    folder = tmp_path / "index"
    elip("index", tmp_path / "photos", "--backbone", tiny("open_clip"), "--out", folder)
    with serving(folder) as client:
        assert len(search(client, "red", limit=50)) == 12
        photos[0].unlink()
        elip("index", tmp_path / "photos", "--model", run, "--out", folder)
        assert client.get("/about").json().items() >= {"images": 11, "reranks": True}.items()
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [run.name]
        assert search(client, "red", limit=50) == Index.open(folder).search("red", 50)
        shutil.rmtree(folder)
        assert client.post("/search", json={"query": "red"}).status_code == 503
        elip("index", tmp_path / "photos", "--backbone", tiny("siglip"), "--out", folder)
        assert client.get("/health").status_code == 200
        assert search(client, "red", limit=50) == Index.open(folder).search("red", 50)


def test_pictures_are_jpegs_that_a_browser_can_keep(client, index):
    address = httpx.URL("/pictures/large", params={"id": str(index.catalog.folder.parent / "3.png")})
    first = client.get(address)
    assert Image.open(io.BytesIO(first.content), formats=["JPEG"]).size == picture(3).size
    assert client.get(address, headers={"If-None-Match": first.headers["ETag"]}).status_code == 304


def test_repeated_and_unknown_ids_each_get_one_result(client, index):
    image_id = str(index.catalog.folder.parent / "3.png")
    response = rerank(client, [f"{image_id}x", image_id, "a red circle", image_id, 7, ""])
    expected = index.rerank("red", [image_id])[0]["score"]
    assert get_scores(response) == [None, expected, None, expected, None, None]
    results = response["results"]
    assert [result["index"] for result in results] == [1, 3, 0, 2, 4, 5]
    assert [(result["relevance_score"], "error" in result) for result in results[2:]] == [(0, True)] * 4
    assert "4 of 6 documents were not scored" in response["warnings"][0]
    assert rerank(client, [])["results"] == []


@pytest.mark.parametrize(
    "document",
    ["/my photos/a red dog", "C:\\my old photos\\dog", "my red dog.JPG", "SKU 42", "red-boots", "17", {"id": "a dog"}],
)
def test_unknown_id_is_not_scored_as_text(client, document):
    response = client.post("/rerank", json={"query": "red", "documents": [document]})
    assert (response.status_code, "is not in the index" in response.json()["detail"]) == (422, True)


def test_text_documents_get_the_cosine_of_their_text_embeddings(client, index):
    texts = ["In 2010, the town had 55,274 people.", "hello", "one red circle", "2010年的人口。", "blue " * 200]
    documents = [*texts[:2], {"text": texts[2]}, {"content": [text_part(texts[3])]}, {"content": texts[4]}]
    response = rerank(client, documents, "one red circle")
    expected = index.model.encode_text(texts) @ index.model.encode_text("one red circle")[0]
    assert get_scores(response) == pytest.approx(expected.tolist(), abs=1e-5)
    assert response["results"][0]["document"] == {"text": "one red circle"}
    assert all(0 <= result["relevance_score"] <= 1 for result in response["results"])
    assert "not the re-ranker's scores" in response["warnings"][0]
    assert "text documents were truncated" in response["warnings"][1]


def test_content_parts_are_one_document_with_the_score_of_its_best_image(client, index):
    scores = index.model.score("red", map(picture, range(3)))[0].tolist()
    multipart = {"content": [text_part("a title"), image_part(0), image_part(1)]}
    response = rerank(client, [multipart, {"content": [image_part(2)]}], {"content": [text_part("red")]})
    assert get_scores(response) == pytest.approx([max(scores[:2]), scores[2]], abs=1e-4)
    assert response["warnings"] == ["Documents that have both images and text were scored by their images alone."]
    assert get_scores(rerank(client, multipart, [text_part("red")])) == pytest.approx([max(scores[:2])], abs=1e-4)


def test_results_echo_documents_with_text(client, index):
    def get_documents(return_documents):
        results = rerank(client, documents, return_documents=return_documents)["results"]
        return [result.get("document") for result in sorted(results, key=lambda result: result["index"])]

    image_id = str(index.catalog.folder.parent / "3.png")
    documents = [{"image": in_base64(0)}, data_url(1), {"id": image_id}]
    expected = [{"image": in_base64(0), "text": ""}, {"text": data_url(1)}, {"id": image_id, "text": image_id}]
    assert get_documents(True) == expected
    assert get_documents(None) == [{"text": ""}, {"text": ""}, {"text": image_id}]
    assert get_documents(False) == [None] * 3
    assert rerank(client, documents, "one red circle")["usage"] == {"prompt_tokens": 3, "total_tokens": 3}


@pytest.mark.parametrize(
    ("query", "expected"), [("red", False), ("red \ud83d", False), ("red " * 200, True)], ids=range(3)
)
def test_query_truncation_is_reported(client, query, expected):
    for path, fields in (("/search", {}), ("/rerank", {"documents": [data_url(0), "\ud83d"]})):
        content = json.dumps({"query": query, **fields})  # httpx cannot encode a lone surrogate
        response = client.post(path, content=content, headers={"Content-Type": "application/json"})
        assert response.json()["query_truncated"] is expected


@pytest.mark.parametrize(
    ("path", "fields"),
    [("/search", {"where": {"colour": "red " * 250_000}}), ("/rerank", {"documents": [{}] * 130_000})],
    ids=["bytes", "delimiters"],
)
def test_body_that_is_expensive_to_parse_gets_413(client, path, fields):
    response = client.post(path, json={"query": "red", **fields})
    assert (response.status_code, "at most" in response.json()["detail"]) == (413, True)


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via"])
def test_proxied_request_is_refused_without_api_key(client, header):
    response = client.post("/search", json={"query": "red"}, headers={header: "value"})
    assert (response.status_code, "ELIP_API_KEY" in response.json()["detail"]) == (403, True)
    assert client.get("/pictures/small?id=1", headers={header: "value"}).status_code == 403


@pytest.mark.parametrize("file_name", ["catalog.sqlite", "vectors"])
def test_missing_index_file_gives_503_until_it_is_restored(monkeypatch, client, index, file_name):
    monkeypatch.setattr(log, "error", (log_lines := []).append)
    path = index.catalog.store / file_name
    backup_path = path.rename(path.with_name("backup"))
    try:
        responses = [client.post("/search", json={"query": "red"}), client.get("/health")]
    finally:
        backup_path.rename(path)
    assert [response.status_code for response in responses] == [503, 503]
    assert file_name not in responses[1].json()["detail"]
    assert [file_name in line for line in log_lines] == [True, True]
    assert client.get("/health").status_code == 200


def test_failing_model_gives_500_and_is_unhealthy_until_it_recovers(monkeypatch, client):
    def raise_device_error(*_):
        raise RuntimeError("device lost")

    with monkeypatch.context() as patch:
        patch.setattr(client.worker.model, "queries", raise_device_error)
        response = client.post("/search", json={"query": "red"})
        assert (response.status_code, "RuntimeError" in response.json()["detail"]) == (500, True)
        assert client.get("/health").status_code == 503
    assert client.get("/health").status_code == 200


def test_integer_ids_and_changed_files(index, photos, tmp_path):
    own_index = Index.build(photos[:2], tmp_path / "index", index.model)
    own_index.add([7], [picture(7)])
    with serving(tmp_path / "index") as client:
        assert get_scores(rerank(client, [7, "7"])) == [own_index.rerank("red", [7])[0]["score"]] * 2
        statuses = [client.get("/pictures/small", params={"id": name}).status_code for name in ("7", "9" * 19)]
        assert statuses == [200, 404]
        picture(99).save(photos[0])
        response = client.post("/rerank", json={"query": "red", "documents": list(map(str, photos[:2]))})
        assert (response.status_code, str(photos[0]) in response.json()["detail"]) == (422, True)


def test_thumbnail_concurrency_and_queue_are_limited(monkeypatch, client, index):
    def encode_when_released(*_):
        thread_ids.add(threading.get_ident())
        release.wait(60)
        return b""

    thread_ids, release, max_pending = set(), threading.Event(), thumbnails.THREAD_COUNT + 2
    monkeypatch.setattr(thumbnails, "encode_thumbnail", encode_when_released)
    monkeypatch.setattr(thumbnails, "MAX_PENDING_THUMBNAILS", max_pending)
    url = httpx.URL("/pictures/small", params={"id": str(index.catalog.folder.parent / "3.png")})
    with ThreadPoolExecutor(max_pending + 1) as pool:
        futures = [pool.submit(client.get, url) for _ in range(max_pending + 1)]
        try:
            wait_until(lambda: len(thread_ids) >= thumbnails.THREAD_COUNT and any(f.done() for f in futures))
            assert client.get("/health").status_code == 200
        finally:
            release.set()
    assert sorted(future.result().status_code for future in futures) == [200] * max_pending + [429]
    assert len(thread_ids) == thumbnails.THREAD_COUNT


@pytest.mark.slow
def test_sigterm_lets_a_running_request_finish(index):
    process = start(sys.executable, "-u", "-m", "elip", "serve", index.catalog.folder, "--port", 0)
    port = int(next(found[1] for line in process.stdout if (found := re.search(r"127\.0\.0\.1:(\d+)", line))))
    body, connection = b'{"query": "red"}', http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(
        "POST", "/search", body[:5], {"Content-Length": str(len(body)), "Content-Type": "application/json"}
    )
    assert httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, timeout=60).is_success
    process.send_signal(signal.SIGTERM)
    time.sleep(0.5)
    connection.send(body[5:])
    assert connection.getresponse().status == 200
    connection.close()
    assert "Traceback" not in finish(process)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_in_a_browser(browser, index, width):
    from playwright.sync_api import expect

    page, errors = browser.new_page(viewport={"width": width, "height": 740}), []
    page.on("pageerror", lambda error: errors.append(error))
    names, query = page.locator(".name"), "red <img src=x onerror=alert(1)>"
    with serving(index.catalog.folder, api_key=KEY) as client:
        page.goto(str(client.base_url))
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#notice")).to_contain_text("Search 24 images")
        page.get_by_role("searchbox").fill(query)
        page.keyboard.press("Enter")
        hits = index.search(query, 48)
        expect(names).to_have_text([hit["metadata"]["title"] for hit in hits])
        expect(page.locator("#results img").last).to_have_js_property("naturalWidth", 48)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.get_by_label("First stage").check()
        hits.sort(key=lambda hit: hit["rank_before"])
        expect(names).to_have_text([hit["metadata"]["title"] for hit in hits])
        names.first.click()
        page.keyboard.press("ArrowRight")
        expect(page.get_by_role("dialog")).to_contain_text(hits[1]["id"])
        assert page.locator("dialog b, .name b").count() == 0
        page.keyboard.press("Escape")
        page.get_by_label("colour").select_option("red")
        expect(names).to_have_count(4)
        page.reload()
        expect(names).to_have_count(4)
        page.get_by_label("sku").select_option("p1")
        page.get_by_role("button", name="Clear the filters").click()
        expect(names).to_have_count(12)
    page.get_by_role("button", name="Search").click()
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    assert not errors
