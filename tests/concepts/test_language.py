"""The language model's two uses, against a server on loopback and a real small model."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import MagicMock

import pytest

from elip import ElipError
from elip.concepts import endpoint, language
from elip.concepts.language import ask
from elip.concepts.options import FILTER_PROMPTS, EncoderOptions, LanguageOptions
from elip.concepts.synonyms import find_synonyms, names_in
from elip.concepts.vocabulary import Concept, load_concepts
from elip.storage.cache import Cache
from tests.helpers import read_json

KEY = "sk-not-to-be-shown"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = request["messages"][-1]["content"]
        self.server.requests.append(request)
        self.server.headers = str(self.headers)
        self.server.asked.append(question)
        self.server.key = self.headers["Authorization"]
        reply = self.server.reply(question)
        status = reply if isinstance(reply, int) else 200
        body = {"choices": [{"message": {"content": reply}}]} if status == 200 else {"error": self.server.key}
        if isinstance(reply, tuple):
            status, body = reply
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """Answers with `server.reply(question)`: a text, a status code, a raw body, or a status code and a JSON body."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.asked, running.requests = [], []
        url = f"http://127.0.0.1:{running.server_port}/v1"
        running.options = LanguageOptions(llm="model", endpoint=url, api_key_env="OPENAI_API_KEY")
        running.flags = ["--llm", "model", "--endpoint", url, "--api-key-env", "OPENAI_API_KEY"]
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


@pytest.fixture
def judge(elip, server, tmp_path):
    (tmp_path / "c.json").write_text('{"tiger": {"definition": "a big cat"}, "yak": []}')
    (tmp_path / "pool.txt").write_text("".join(f"tiger shark {n}\n" * 3 + f"tiger cub {n}\n" for n in range(10)))
    command = ["concepts", "count", tmp_path / "c.json", tmp_path / "pool.txt", "--out", tmp_path / "out.json"]
    return lambda *more, fails=False: elip(*command, *server.flags, *more, fails=fails)


def test_rate_limits_server_errors_and_empty_replies_are_retried(server):
    replies = iter([429, 429, 500, "", None, " fine "])
    server.reply = lambda _: next(replies)
    assert ask(["why?", "why?"], server.options, 8) == ask(["why?"] * 2, server.options, 8) == ["fine", "fine"]
    assert (len(server.asked), server.key) == (6, f"Bearer {KEY}")


def test_an_answer_that_stays_empty_is_not_cached(server):
    server.reply = lambda _: b'{"choices": []}'
    assert ask(["why?"], server.options, 8) == [""]
    server.reply = lambda _: "because"
    assert ask(["why?"], server.options, 8) == ["because"]


@pytest.mark.parametrize("reply", [401, 429, b"<html>", b"{}x", b"[]", b'{"choices": [{}]}'])
def test_a_failure_names_the_endpoint_and_never_the_key(judge, server, tmp_path, reply):
    server.reply = lambda _: reply
    printed = judge(fails=True)
    assert "The endpoint at 127.0.0.1" in printed
    assert KEY not in printed
    assert not (tmp_path / "out.json").exists()


def test_a_rerun_asks_only_what_was_not_answered(monkeypatch, judge, server):
    monkeypatch.setattr(endpoint, "MAX_CONCURRENT_REQUESTS", 1)
    server.reply = lambda _: "yes" if len(server.asked) <= 7 else 400
    judge(fails=True)
    server.asked, server.reply = [], lambda _: "yes"
    judge()
    assert len(server.asked) == 20 - 7


def make_completion(content, finish_reason="stop", refusal=None):
    return 200, {"choices": [{"finish_reason": finish_reason, "message": {"content": content, "refusal": refusal}}]}


@pytest.mark.parametrize("api_key_env", [None, "LAB_KEY"])
def test_openai_credentials_are_not_sent_to_another_host(server, monkeypatch, api_key_env):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway-Key: {KEY}\nAuthorization: Bearer {KEY}")
    monkeypatch.setenv("OPENAI_BASE_URL", server.options.endpoint)
    monkeypatch.setenv("LAB_KEY", "lab-key")
    server.reply = lambda _: "yes"
    assert ask(["why?"], replace(server.options, api_key_env=api_key_env), 8) == ["yes"]
    assert KEY not in server.headers
    assert server.key == ("Bearer lab-key" if api_key_env else "Bearer none")


@pytest.mark.parametrize(
    ("url", "expected_key"),
    [
        ("https://api.openai.com/v1", KEY),
        ("HTTPS://EU.api.openai.com:443/v1", KEY),
        ("http://api.openai.com/v1", ""),
        ("https://api.openai.com.example.org/v1", ""),
        ("https://myapi.openai.com/v1", ""),
        ("https://api.openai.com@example.org/v1", ""),
        ("https://example.org/api.openai.com/v1", ""),
    ],
)
def test_openai_api_key_is_the_default_only_for_openai(monkeypatch, url, expected_key):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert endpoint.read_api_key(LanguageOptions(llm="model", endpoint=url)) == expected_key


def test_api_key_env_must_be_set_and_is_not_printed(server):
    with pytest.raises(ElipError, match="--api-key-env must be the name") as error:
        ask(["why?"], replace(server.options, api_key_env=KEY), 8)
    assert KEY not in str(error.value)


@pytest.mark.parametrize(
    "reply",
    [
        make_completion("1. big cat\n2. panthera ti", "length"),
        make_completion("<think>The user wants", "length"),
        make_completion("<think>The user wants"),
        make_completion("<think>Done.</think>"),
        make_completion(None, "length"),
        make_completion("1. big cat", "content_filter"),
        make_completion("Not possible", refusal="Not possible"),
        make_completion("I\u2019m sorry, but I can\u2019t help with that."),
        make_completion("<think>No.</think>I cannot assist, please try again."),
    ],
)
def test_incomplete_reply_or_refusal_is_not_used_or_cached(server, reply):
    server.reply = lambda _: reply
    assert ask(["why?"], server.options, 8) == [""]
    server.reply = lambda _: "because"
    assert ask(["why?"], server.options, 8) == ["because"]


def test_unvalidated_cache_entries_are_ignored(server):
    Cache("answers", server.options.endpoint, "model", [], 8).put([(b"why?", b"1. trunc")])
    server.reply = lambda _: "because"
    assert ask(["why?"], server.options, 8) == ["because"]


def test_truncated_reply_is_retried_with_a_larger_token_limit(server):
    rejection = 400, {"error": {"message": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}}
    replies = iter([rejection, make_completion("", "length"), make_completion("because")])
    server.reply = lambda _: next(replies)
    assert ask(["why?"], server.options, 8) == ["because"]
    limits = [(request.get("max_tokens"), request.get("max_completion_tokens")) for request in server.requests]
    assert limits == [(1024, None), (None, 1024), (None, 8192)]


@pytest.mark.parametrize("reasoning", ["<think>\nYes or no?\n</think>\n\n", "Yes or no?</think>"])
def test_judge_ignores_reasoning(judge, server, tmp_path, reasoning):
    server.reply = lambda question: reasoning + ("No." if "shark" in question else "Yes.")
    judge()
    assert read_json(tmp_path / "out.json")["0"]["llama_relevance_ratio"] == 0.25


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([("1. big cat\n2. panthera ti", True)], "1. big cat"),
        ([("big cat, panthera tigris", False)], "big cat, panthera tigris"),
        ([("<think>The user", True), ("<think>The user asks.</think> big cat", False)], "big cat"),
        ([("<think>The user", True), ("<think>The user asks, and", True)], ""),
    ],
)
def test_local_model_drops_truncated_text(monkeypatch, replies, expected):
    remaining_replies = iter(replies)
    monkeypatch.setattr(language, "load_language_model", lambda *_: (MagicMock(), MagicMock()))
    monkeypatch.setattr(language, "_generate_replies", lambda *_: [next(remaining_replies)])
    assert ask(["why?"], LanguageOptions(llm="lab/model"), 8) == [expected]


def test_the_judged_share_corrects_the_estimate(judge, server, tmp_path):
    server.reply = lambda question: "No." if "shark" in question else "Yes, it does"
    judge()
    tiger, yak = read_json(tmp_path / "out.json").values()
    assert (tiger["actual_freq"], tiger["llama_relevance_ratio"], tiger["relevant_total"]) == (40, 0.25, 10)
    assert yak["relevant_total"] == 0
    assert "a big cat" in server.asked[0]


def test_a_model_that_will_not_judge_is_refused(judge, server):
    server.reply = lambda _: "Perhaps"
    assert "only 0 of 5 questions" in judge("--num-judged", 5, fails=True)


@pytest.mark.parametrize(
    ("answer", "names"),
    [
        (
            'Sure!\n1. "Big_Cat" (informal)\n2) **Bengal-tiger**: a kind\n3. big cat\nAnything else?',
            ["big cat", "bengal tiger"],
        ),
        ("<think>1. hmm</think>Other names: Sheep's wool, fleece.", ["sheeps wool", "fleece"]),
        ("I am sorry but there is no other name for it that I know", []),
        ("Thanks for asking, but there is no other name.", []),
        ("1. puma 2. cougar - a cat\n3.", ["puma", "cougar"]),
    ],
)
def test_answers_are_cleaned(answer, names):
    assert names_in(answer) == names


def test_synonyms_that_are_another_concepts_name_are_dropped(elip, server, tiny, tmp_path):
    (tmp_path / "c.txt").write_text("red circle\nblue square\n")
    server.reply = lambda _: "1. Red-circle\n2. blue square"
    command = ["concepts", "synonyms", tmp_path / "c.txt", "--backbone", tiny("clip"), "--out", tmp_path / "out.json"]
    assert "--llm" in elip(*command, fails=True)
    assert "blue square (for red circle) is nearer to blue square" in elip(*command, *server.flags)
    assert [concept.synonyms for concept in load_concepts(tmp_path / "out.json")] == [("red circle",), ("blue square",)]


@pytest.mark.pretrained
@pytest.mark.slow
def test_own_synonyms_are_filtered_by_a_real_text_encoder():
    concepts = [Concept("dog", ("puppy", "automobile")), Concept("car", ("automobile",))]
    found = find_synonyms(concepts, encoder=EncoderOptions(backbone="ViT-B-32:openai", prompts=FILTER_PROMPTS))
    assert [concept.synonyms for concept in found.concepts] == [("dog", "puppy"), ("car", "automobile")]


@pytest.mark.pretrained
@pytest.mark.parametrize("model", [SMALL_MODEL, "google/flan-t5-small"])
@pytest.mark.slow
def test_a_real_local_model_answers(monkeypatch, model):
    questions = [
        "Ann has lived in Paris for all of her life. In which city does Ann live?",
        "Is a dog an animal or a plant?",
    ]
    answers = ask(questions, LanguageOptions(llm=model), 10)
    assert "paris" in answers[0].lower()
    assert "animal" in answers[1]
    assert "?" not in "".join(answers)
    monkeypatch.setattr(language, "_local", None)
    assert ask(questions, LanguageOptions(llm=model), 10) == answers
