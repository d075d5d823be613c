"""Extracts the answer from a language model's reply."""

import re

_CLOSED_REASONING = re.compile(r".*(</think(ing)?>|\[/THINK])", re.DOTALL)
"""The opening tag is optional, because some chat templates put it in the prompt."""
_REASONING_START = re.compile(r"<think(ing)?>|\[THINK]")
_REFUSAL = re.compile(
    r"\W*(sorry|unfortunately|(my )?apologies|as an? (ai|language model)"
    r"|i(\Wm| am) (\w+ )?(sorry|afraid|unable|not)"
    r"|i (can\W?t|cannot|can not|won\Wt|will not|do not|don\Wt|must|apologi[sz]e))\b",
    re.IGNORECASE,
)
_LAST_LIST_ITEM = re.compile(r"[\n,;][^\n,;]*\Z")


def remove_reasoning(reply: str) -> str:
    """Returns the text after the reasoning block, which is empty if that block is not closed."""
    if closed_block := _CLOSED_REASONING.match(reply):
        reply = reply[closed_block.end() :]
    return _REASONING_START.split(reply)[0].strip()


def ends_in_reasoning(text: str) -> bool:
    """Returns whether `text` opens a reasoning block that it does not close."""
    closed_block = _CLOSED_REASONING.match(text)
    return bool(_REASONING_START.search(text, closed_block.end() if closed_block else 0))


def extract_answer(reply: str) -> str:
    """Returns `reply` without its reasoning, or an empty string if it is a refusal or has no answer."""
    answer = remove_reasoning(reply)
    return "" if _REFUSAL.match(answer) else answer


def remove_last_item(truncated_answer: str) -> str:
    """Removes the text after the last separator, where a token limit may have cut a name in two."""
    return _LAST_LIST_ITEM.sub("", truncated_answer).strip()
