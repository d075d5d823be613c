"""A backbone as its adapter left it, kept in the cache so that the next command starts in a second.

Importing open_clip or transformers takes several seconds, and a snapshot needs neither. It is found by the backbone's
name, and holds until the files of its folder change or `elip download` fetches it again. One that cannot be used is
passed over.
"""

import contextlib
import hashlib
import importlib.util
import pickle
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from torch import Tensor, nn
from torch.utils import serialization
lazy import filelock
lazy import tokenizers

from elip.backbones import encoders, heads, layers
from elip.backbones.base import Backbone, BackboneSpec
from elip.backbones.identity import PROBE, hash_adapters
from elip.backbones.images import Preprocessing
from elip.backbones.open_clip_files import open_clip_file
from elip.backbones.tokenizing import clip_tokenize
from elip.storage.cache import cache_folder, make_cache_folder
from elip.storage.written import checksum

PROBES = [PROBE, "", "Ünï côde &amp; 犬 🐕", "many words " * 100]
DISK_NEEDED = 3
"""A snapshot only saves time, so it is written only where this many of its size would fit."""
_PARTS = "stem", "blocks", "head", "text", "embedding_size", "logit_scale", "spec"
_CLASSES = [
    *(encoders.Stem, encoders.TextEncoder, heads.ClassTokenHead, heads.AttentionPoolHead, Preprocessing, BackboneSpec),
    *(layers.Block, layers.FeedForward, layers.Linear, nn.Embedding, nn.Identity, nn.LayerNorm, nn.ModuleList),
]
"""All that a snapshot may hold beside tensors and plain values."""
_FAILURES = (OSError, RuntimeError, pickle.PickleError, AttributeError)


def read_snapshot(name: str, version: str) -> Backbone | None:
    """In fp32 on the CPU."""
    with contextlib.suppress(*_FAILURES), torch.serialization.safe_globals(list(_CLASSES)):
        for path in cache_folder().glob(f"{_family(name)}-{version}-*.pt"):
            if path.stem.endswith(checksum(path)):
                return _assembled(**torch.load(path, weights_only=True, mmap=True))
            path.unlink()
    return None


def _assembled(spec: BackboneSpec, tokenizer: str | None, length: int, **parts: Any) -> Backbone:
    @cache
    def load_tokenizer() -> Callable[[list[str]], Tensor]:
        """A large vocabulary takes a second to read, which a job on images alone is spared."""
        return _tokenize(None if tokenizer is None else tokenizers.Tokenizer.from_str(tokenizer), length)

    if tokenizer is None:  # importing CLIP's sets a variable, which only the caller of `read_snapshot` takes back
        load_tokenizer()
    backbone = Backbone(name=spec.name, tokenize=lambda texts: load_tokenizer()(texts), **parts).eval()
    backbone.spec = spec
    return backbone


def write_snapshot(name: str, backbone: Backbone, tokenizer: Any, version: str) -> None:
    """`tokenizer` is the library's. A backbone with other parts than the usual ones gets no snapshot.

    `version` is from before the backbone was loaded, since its files may have changed in the meantime.
    """
    # This call also gives a tokenizer of transformers its padding and its length.
    tokens, folder = backbone.tokenize(PROBES), cache_folder()
    core, length = getattr(tokenizer, "backend_tokenizer", None), tokens.shape[1]
    if type(backbone) is not Backbone or not (core or hasattr(tokenizer, "bpe_ranks")):
        return
    size, stem = sum(weight.nbytes for weight in backbone.parameters()), f"{_family(name)}-{version}"
    with contextlib.suppress(*_FAILURES):
        make_cache_folder()
        # Of the processes that start together, one writes and the others go on. A time-out is an OSError.
        with filelock.FileLock(folder / f".{_family(name)}.lock", timeout=0):
            if any(folder.glob(f"{stem}-*.pt")) or not torch.equal(_tokenize(core, length)(PROBES), tokens):
                return
            forget_snapshot(name)
            if shutil.disk_usage(folder).free > DISK_NEEDED * size:
                parts = {part: getattr(backbone, part) for part in _PARTS}
                _save(parts | {"tokenizer": core and core.to_str(), "length": length}, folder / stem)


def _save(parts: dict[str, Any], stem: Path) -> None:
    """The name ends with the file's checksum, so it needs neither torch's own nor a flush. Each would take seconds."""
    unfinished = stem.with_suffix(".part")
    try:
        with serialization.config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            torch.save(parts, unfinished)
        unfinished.rename(f"{stem}-{checksum(unfinished)}.pt")
    finally:
        unfinished.unlink(missing_ok=True)


def forget_snapshot(name: str) -> None:
    """Also removes what a killed process left unfinished."""
    for path in cache_folder().glob(f"{_family(name)}-*"):
        with contextlib.suppress(OSError):  # the cache may be read-only
            path.unlink()


def _tokenize(core: tokenizers.Tokenizer | None, length: int) -> Callable[[list[str]], Tensor]:
    """None stands for CLIP's own tokenizer."""
    if core is None:
        return clip_tokenize(open_clip_file("tokenizer").SimpleTokenizer(context_length=length))
    return lambda texts: torch.tensor([each.ids for each in core.encode_batch([text.lower() for text in texts])])


def _family(name: str) -> str:
    """Only the newest snapshot of a name is kept. `NAME` and each `NAME@REVISION` are different names."""
    return f"backbone-{_hashed(name)}"


def snapshot_version(name: str) -> str:
    """It changes with the files of the backbone's folder, and with the code that adapts it or tokenizes for it."""
    files = sorted(Path(name).glob("*")) if Path(name).is_absolute() else []
    libraries = (importlib.util.find_spec(library) for library in ("open_clip", "tokenizers"))
    files += [Path(library.origin) for library in libraries if library and library.origin]
    stamps = [(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in files if path.exists()]
    return _hashed((constants.HF_HUB_CACHE, stamps, hash_adapters()))


def _hashed(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
