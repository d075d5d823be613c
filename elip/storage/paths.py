"""Asking whether a path is there. pathlib answers no for one that we may not look at, and these say why instead."""

import errno
import os
import stat

from elip.errors import ElipError

type AnyPath = str | os.PathLike[str]

_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL}
"""The errors that mean that nothing is there. The last two are for text that cannot be a file's name."""


def exists(path: AnyPath) -> bool:
    return bool(_mode(path))


def is_dir(path: AnyPath) -> bool:
    return stat.S_ISDIR(_mode(path))


def is_file(path: AnyPath) -> bool:
    """Also raises for a file that may not be read, which safetensors would call missing, and SQLite damaged."""
    found = stat.S_ISREG(_mode(path))
    # Opening and closing it as a test would release the locks that SQLite holds on it in other threads.
    if found and not os.access(path, os.R_OK):
        raise _unreadable(path, errno.EACCES)
    return found


def _mode(path: AnyPath) -> int:
    """0 if there is nothing at `path`."""
    try:
        return os.stat(path).st_mode  # noqa: PTH116 (a Path would take "" for the working folder)
    except ValueError:  # a null byte
        return 0
    except OSError as error:
        if error.errno in _ABSENT:
            return 0
        raise _unreadable(path, error.errno or errno.EIO) from error


def _unreadable(path: AnyPath, number: int) -> ElipError:
    return ElipError(
        f"Cannot read {path}: {os.strerror(number)}. Check that you have access to it and to the folders above it."
    )
