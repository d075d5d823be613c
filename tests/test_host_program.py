"""Only the commands change their process. A program that imports elip keeps its own settings."""

import sys

import pytest

from elip import Reranker
from tests.helpers import finish, start

PROGRAM = """
import logging, os, signal, sys, warnings
import accelerate, scipy.optimize, scipy.sparse, sympy, torch  # each adds a filter for its own warnings
from PIL import Image, ImageFile

def settings():
    logs = [(log.level, log.propagate, log.handlers[:]) for log in map(logging.getLogger, ("", "elip"))]
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    pillow = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    return dict(os.environ), warnings.filters[:], logs, handlers, pillow, sys.path[:], torch.get_rng_state().tolist()

before = settings()
from elip import Index, Reranker, evaluate, prepare, train
assert all(map(callable, (Index, Reranker, evaluate, prepare, train)))
for model in sys.argv[1:]:
    Reranker.load(model).score("red", Image.new("RGB", (8, 8)))
for old, new in zip(before, settings()):
    assert old == new, (old, new)
"""


@pytest.mark.slow
def test_importing_and_loading_change_nothing(run, plain, recipe, tmp_path):
    Reranker(plain("siglip").backbone, recipe).save(tmp_path)
    unset = dict.fromkeys(["TOKENIZERS_PARALLELISM", "TORCHINDUCTOR_CACHE_DIR", "LRU_CACHE_CAPACITY"])
    assert "Error" not in finish(start(sys.executable, "-c", PROGRAM, run, tmp_path, **unset))
