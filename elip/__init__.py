"""A text-to-image re-ranker on a frozen vision-language model."""

from elip.errors import ElipError
from elip.version import __version__

# Importing torch takes seconds, which `elip --help` should not pay.
lazy from elip.data.preparation import prepare
lazy from elip.evaluation.evaluator import evaluate
lazy from elip.reranker import Reranker
lazy from elip.search.index import Index
lazy from elip.training.trainer import train

__all__ = ["ElipError", "Index", "Reranker", "__version__", "evaluate", "prepare", "train"]
