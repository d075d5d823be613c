"""Asking a language model, on this machine or at an endpoint that the user names. Answers are cached."""

import os
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

lazy import torch
lazy import transformers

from elip.concepts.endpoint import TOKEN_LIMITS, request_answers
from elip.concepts.options import LanguageOptions
from elip.concepts.replies import ends_in_reasoning, extract_answer, remove_last_item
from elip.errors import ElipError, first_line
from elip.runtime.progress import progress_bar, status
from elip.storage.cache import Cache
lazy from elip.runtime.devices import describe_device, pick_device, pick_dtype
lazy from elip.storage.hub import cache_first, offline_remedy, without_loading_bar

QUESTIONS_PER_BATCH = 16
CACHE_VERSION = 2
"""Entries without this version in their key may be truncated replies or refusals."""


def ask(questions: Sequence[str], options: LanguageOptions, max_tokens: int, device: str | None = None) -> list[str]:
    """Returns the answer to each question, without the model's reasoning.

    An incomplete reply or a refusal gives an empty string, which is not cached. `max_tokens` is the length of the
    longest useful answer. A local model stops there, unless it is still reasoning.
    """
    name = str(options.llm)
    cache = Cache("answers", CACHE_VERSION, options.endpoint, name, _version(name), max_tokens)
    distinct = list(dict.fromkeys(questions))
    answers = {distinct[place]: value.decode() for place, value in cache.get(q.encode() for q in distinct)}
    if missing := sorted((question for question in distinct if question not in answers), key=len):
        replies = request_answers(missing, options) if options.endpoint else _local(missing, name, max_tokens, device)
        with progress_bar(f"Asking {name}", len(missing), " questions") as bar:
            for question, reply in zip(missing, replies, strict=True):
                answers[question] = reply
                if reply:
                    cache.put([(question.encode(), reply.encode(errors="replace"))])
                bar.update()
    return [answers[question] for question in questions]


def _version(name: str) -> list[tuple[str, int]]:
    """What tells one model in a folder from another that was there before."""
    return sorted((file.name, file.stat().st_mtime_ns) for file in os.scandir(name)) if os.path.isdir(name) else []  # noqa: PTH112


def load_language_model(name: str, dtype: Any = "auto") -> tuple[Any, Any]:
    """The model, on the CPU, and its tokenizer."""

    def load() -> tuple[Any, Any]:
        two_part = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if two_part else transformers.AutoModelForCausalLM
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right" if two_part else "left")
        with without_loading_bar():
            return kind.from_pretrained(name, dtype=dtype), tokenizer

    try:
        return cache_first(name, load)
    except (OSError, ValueError) as error:
        raise ElipError(
            f"Cannot load the language model '{name}': {first_line(error)}\n"
            f"Give a transformers id or folder, or add --endpoint for a model on a server.\n"
            f"{offline_remedy(f'--llm {name}')}"
        ) from error


def _local(questions: list[str], name: str, max_tokens: int, device_name: str | None) -> Iterator[str]:
    device = pick_device(device_name)
    dtype = pick_dtype("auto", device)
    dtype = torch.float32 if dtype == torch.float16 else dtype  # many language models overflow in fp16
    model, tokenizer = load_language_model(name, dtype)
    status.info(f"Running {name} on {describe_device(device, dtype)}.")
    model = model.to(device)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for batch in batched(questions, QUESTIONS_PER_BATCH):
        replies = _generate_replies(model, tokenizer, batch, max_tokens)
        if any(ends_in_reasoning(reply) for reply, _ in replies):
            replies = _generate_replies(model, tokenizer, batch, max_tokens + TOKEN_LIMITS[0])
        for reply, is_truncated in replies:
            answer = extract_answer(reply)
            yield remove_last_item(answer) if is_truncated else answer


def _generate_replies(model: Any, tokenizer: Any, questions: Sequence[str], max_tokens: int) -> list[tuple[str, bool]]:
    """Returns each question's reply, and whether it was truncated at `max_tokens`."""
    prefix = ""
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": question}] for question in questions]
        template_options = {"add_generation_prompt": True, "enable_thinking": False}
        inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", **template_options)
        if tokenizer.apply_chat_template(chats[0], tokenize=False, **template_options).rstrip().endswith("<think>"):
            prefix = "<think>"
    else:
        inputs = tokenizer(list(questions), padding=True, return_tensors="pt")
    tokens = model.generate(
        **inputs.to(model.device), max_new_tokens=max_tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id
    )
    new_tokens = tokens if model.config.is_encoder_decoder else tokens[:, inputs["input_ids"].shape[1] :]
    eos_ids = model.generation_config.eos_token_id
    final_ids = {tokenizer.pad_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])}
    replies = tokenizer.batch_decode(new_tokens, skip_special_tokens=True)
    last_ids = new_tokens[:, -1].tolist()
    return [(prefix + reply, last_id not in final_ids) for reply, last_id in zip(replies, last_ids, strict=True)]
