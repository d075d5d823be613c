"""Loading from the Hugging Face hub, on machines that may have no network."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import constants
lazy import huggingface_hub
lazy import transformers

from elip.errors import ElipError
from elip.storage.cache import cache_folder, make_cache_folder


def offline_remedy(arguments: str) -> str:
    return f"If this machine is offline, run `elip download {arguments}` on one that shares its home folder or HF_HOME."


def _mark(name: str) -> Path:
    return cache_folder() / "downloaded" / hashlib.sha256(repr((constants.HF_HUB_CACHE, name)).encode()).hexdigest()


def record_download(name: str) -> None:
    """Records that all files of `name` are in the hub cache, so that `cache_first` loads it without the network."""
    with contextlib.suppress(OSError):
        make_cache_folder()
        _mark(name).parent.mkdir(exist_ok=True)
        _mark(name).touch()


def resolve_commit_hash(repo_id: str, revision: str | None, token: str | None) -> str:
    """Returns the commit of `revision`, by default the main branch. Offline, it is the one in the hub cache."""
    try:
        return huggingface_hub.resolve_revision(
            repo_id, revision=revision, token=token, local_files_only=constants.HF_HUB_OFFLINE
        ).resolved
    except huggingface_hub.errors.RevisionResolutionError as error:
        raise FileNotFoundError(f"{repo_id}@{revision or 'main'} is not cached, and the hub is unreachable.") from error
    except huggingface_hub.errors.RevisionNotFoundError as error:
        raise ElipError(f"The hub repository {repo_id} has no branch, tag or commit '{revision}'.") from error
    except huggingface_hub.errors.RepositoryNotFoundError as error:
        raise ElipError(
            f"The hub repository {repo_id} does not exist, or is private or gated. Check the name, or set HF_TOKEN "
            "(in Python, token=) to a token that may read it."
        ) from error


def forget_download(name: str) -> None:
    """The next load asks the hub again."""
    _mark(name).unlink(missing_ok=True)


@contextlib.contextmanager
def without_loading_bar() -> Iterator[None]:
    """transformers leaves a bar on the screen for the instant that loading takes. Downloads keep theirs."""
    previous = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)


def cache_first[Loaded](name: str, load: Callable[[], Loaded]) -> Loaded:
    """What was once loaded whole is loaded without the network, where each request would wait for its time-out.

    A half-finished download must not count: offline, transformers makes up a tokenizer whose files are missing.
    """
    if constants.HF_HUB_OFFLINE or Path(name).is_dir():
        return load()
    if _mark(name).exists():
        constants.HF_HUB_OFFLINE = True
        try:
            with contextlib.suppress(OSError, RuntimeError, ValueError):  # the cache has been emptied since
                return load()
        finally:
            constants.HF_HUB_OFFLINE = False
    loaded = load()
    record_download(name)
    return loaded
