"""The memory of the paper's recipe.

python -m benchmarks.training SOURCE [--backbone ViT-B-16:openai]
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import tyro

from benchmarks.common import report, run_python
from elip.data.options import SourceOptions
from elip.data.preparation import prepare
from elip.recipes import load_recipe


def memory(source: Path, /, backbone: str = "ViT-B-16:openai"):
    """`elip_c` for two whole steps at group 10 and one at group 40, the last followed by a checkpoint."""
    figures = {}
    with TemporaryDirectory() as name:
        for size, steps in ((10, 2), (40, 1)):
            data, recipe = Path(name, f"data-{size}"), load_recipe("elip_c")
            recipe = replace(recipe, backbone=backbone, group_size=size, validation_share=0)
            prepare(source, data, recipe, SourceOptions(limit=40))
            options = ["--config", "elip_c", "--max-steps", steps, "--checkpoint-minutes", 0]
            figures[size] = run_python("-m", "elip", "train", "--data", data, "--out", data / "run", *options)
    report({"groups": figures, "ratio": round(figures[40]["peak_gb"] / figures[10]["peak_gb"], 2)})


if __name__ == "__main__":
    tyro.cli(memory)
