"""Requests to an OpenAI-compatible endpoint, and the choice of the credentials that it receives."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

lazy import openai

from elip.concepts.options import LanguageOptions
from elip.concepts.replies import ends_in_reasoning, extract_answer
from elip.errors import ElipError
from elip.runtime.progress import log, read_ahead

OPENAI_HOST = "api.openai.com"
PUBLIC_HEADERS = {"accept", "content-type", "user-agent"}
MAX_CONCURRENT_REQUESTS = 4
MAX_RETRIES = 6
"""Retries after a rate limit or a server error. The client waits as long as the server asks."""
MAX_EMPTY_REPLIES = 3
TIMEOUT_SECONDS = 120
TOKEN_LIMITS = (1024, 8192)
"""The first fits a small model's context. A truncated reply, usually reasoning, is requested again with the second."""
COMPLETE_FINISH_REASONS = {"stop", "eos", "eos_token", "end_turn", "stop_sequence"}


def is_openai_endpoint(endpoint: str) -> bool:
    """Returns whether `endpoint` is OpenAI's API, or one of its regional hosts, over HTTPS."""
    url = urlsplit(endpoint)
    return url.scheme == "https" and f".{url.hostname}".endswith(f".{OPENAI_HOST}")


def read_api_key(options: LanguageOptions) -> str:
    """Returns the key for `options.endpoint`, or an empty string. OPENAI_API_KEY is the default only for OpenAI."""
    variable_name = options.api_key_env or ("OPENAI_API_KEY" if is_openai_endpoint(str(options.endpoint)) else None)
    api_key = os.environ.get(variable_name, "").strip() if variable_name else ""
    # These messages omit the value of --api-key-env, which may be a key that was passed by mistake.
    if options.api_key_env and not api_key:
        raise ElipError("--api-key-env must be the name of an environment variable that is set to the API key.")
    if not (api_key.isascii() and api_key.isprintable()):  # the HTTP library would quote it in its error
        raise ElipError(f"{variable_name} contains characters that are not printable ASCII. Set it again.")
    return api_key


def _build_header_overrides(client: openai.OpenAI, endpoint: str) -> dict[str, Any]:
    """Keeps from other hosts the headers that `client` takes from OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and so on."""
    if is_openai_endpoint(endpoint):
        return {}
    omitted_names = {name.lower() for name in client.default_headers} - PUBLIC_HEADERS
    return {**dict.fromkeys(omitted_names, openai.omit), "authorization": f"Bearer {client.api_key}"}


class _Session:
    """Its methods may be called from several threads."""

    def __init__(self, options: LanguageOptions) -> None:
        self.model_name = str(options.llm)
        self.host = urlsplit(str(options.endpoint)).netloc.rpartition("@")[2]
        self.api_key = read_api_key(options)
        # Without an explicit key, the client would read OPENAI_API_KEY.
        self.client = openai.OpenAI(
            base_url=options.endpoint, api_key=self.api_key or "none", max_retries=MAX_RETRIES, timeout=TIMEOUT_SECONDS
        )
        self.header_overrides = _build_header_overrides(self.client, str(options.endpoint))
        self.limit_parameter = "max_tokens"

    def request_answer(self, question: str) -> tuple[str, str | None]:
        """Returns a complete answer and None, or an empty string and the reason that there is none."""
        token_limits = list(TOKEN_LIMITS)
        empty_count = 0
        while empty_count < MAX_EMPTY_REPLIES:
            reply, finish_reason = self._request_reply(question, token_limits[0])
            if finish_reason == "length" or ends_in_reasoning(reply):
                token_limit = token_limits.pop(0)
                if not token_limits:
                    return "", f"truncated, with a limit of {token_limit:,} tokens"
            elif finish_reason not in COMPLETE_FINISH_REASONS:
                return "", f"finish_reason={finish_reason}"
            elif reply:
                answer = extract_answer(reply)
                return answer, None if answer else "refused"
            else:
                empty_count += 1
        return "", "empty"

    def _request_reply(self, question: str, token_limit: int) -> tuple[str, str]:
        """Returns the content and the finish reason."""
        try:
            choices = self._create_completion(question, token_limit).choices
            if not choices:
                return "", "stop"
            message, finish_reason = choices[0].message, choices[0].finish_reason or "stop"
            return (message.content or "").strip(), "refusal" if message.refusal else finish_reason.lower()
        except openai.OpenAIError as error:
            # Servers echo a rejected key, so neither their message nor a traceback may show it.
            problem = str(error).replace(self.api_key, "[key]") if self.api_key else str(error)
        except AttributeError, TypeError, ValueError:
            problem = "its reply is not a chat completion"
        key_remedy = "the API key" if self.api_key else "whether it needs a key (--api-key-env VARIABLE; none was sent)"
        raise ElipError(
            f"The endpoint at {self.host} failed: {problem[:300]}\nCheck --endpoint, --llm and {key_remedy}, and "
            "run the command again. The answers so far are kept."
        )

    def _create_completion(self, question: str, token_limit: int) -> Any:
        request: dict[str, Any] = {"model": self.model_name, "messages": [{"role": "user", "content": question}]}
        limit_parameter = self.limit_parameter
        request[limit_parameter] = token_limit
        try:
            return self.client.chat.completions.create(**request, extra_headers=self.header_overrides)
        except openai.BadRequestError as error:
            # Many servers know only `max_tokens`. OpenAI's reasoning models reject it, and name its replacement.
            if limit_parameter != "max_tokens" or "max_completion_tokens" not in str(error):
                raise
        self.limit_parameter = "max_completion_tokens"
        return self._create_completion(question, token_limit)


def request_answers(questions: Sequence[str], options: LanguageOptions) -> Iterator[str]:
    """Yields the answer to each question, or an empty string if its reply is incomplete or a refusal."""
    session, failure_counts = _Session(options), Counter[str]()
    with session.client:
        results = read_ahead(session.request_answer, questions, MAX_CONCURRENT_REQUESTS - 1, MAX_CONCURRENT_REQUESTS)
        for answer, failure in results:
            if failure:
                failure_counts[failure] += 1
            yield answer
    for failure, count in failure_counts.items():
        log.warning(f"Discarded {count:,} of {len(questions):,} replies from {session.host}: {failure}.")
