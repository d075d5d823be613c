"""Errors that the user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from itertools import islice


class ElipError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class ImageError(ElipError):
    """An image is missing or cannot be decoded."""


class IndexStorageError(ElipError):
    """An index's catalog or store is missing, corrupt or unreadable. The request itself may be valid."""


class NonFiniteError(ElipError):
    """A model computed NaN or infinity, usually through an overflow in fp16."""


class StoppedError(ElipError):
    """A signal ended a run in good order, before its last step."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def first_few(lines: Iterable[str], total: int, limit: int = 5) -> str:
    """An indented list to end a message with."""
    rest = [f"and {total - limit:,} more"] if total > limit else []
    return "".join(f"\n  {line}" for line in [*islice(lines, limit), *rest])


def is_out_of_memory(error: BaseException) -> bool:
    """By its text, since torch raises a plain RuntimeError for the host's memory and for some CUDA libraries."""
    marks = ("can't allocate memory", "out of memory", "_STATUS_ALLOC_FAILED")
    return type(error).__name__ == "OutOfMemoryError" or any(mark in str(error) for mark in marks)
