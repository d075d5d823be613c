import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import pytrec_eval
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from elip import Reranker
from elip.data.options import SourceOptions
from elip.data.sources import read_rows
from elip.model.calibration import Calibration, ListwiseCalibration

ROOT = Path(__file__).parent.parent
GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
TEXTS = ["one red circle", "two blue squares above three green triangles", "yellow"]
TREC_NAMES = {f"recall@{k}": f"success_{k}" for k in (1, 5, 10)}
TREC_NAMES |= {"mrr": "recip_rank", "ndcg@10": "ndcg_cut_10", "map": "map"}


def random_pixels(count, size=32, seed=0):
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def picture(seed, size=(48, 40)):
    """Smooth random colours, so that it survives JPEG and resizing as a photo does."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def randomize_fitted_scores(model):
    """An untrained model's do nothing."""
    adapter = model.scores.adapter
    for layer in (adapter.for_texts, adapter.for_images):
        layer.weight.normal_(std=0.2)
    if model.settings.prompt_entry == "pooling":
        model.scores.prompts.mapper[-2].weight.data.normal_()
    if hubness := model.scores.by_name.get("hubness"):
        hubness.centres[:9] = torch.nn.functional.normalize(torch.randn_like(hubness.centres[:9]))
        hubness.sizes[:9] = torch.arange(3, 12)
    return model


def weigh_every_score(run):
    """A tiny random backbone earns some scores no weight, and those would then never be computed."""
    model = Reranker.load(run, device="cpu")
    model.fusion = {name: score.default_weight for name, score in model.scores.items()}
    listwise = ListwiseCalibration(slope=8.0, bias=0.0, no_match_score=-0.2)
    calibration = Calibration(slope=5.0, midpoint=0.1, listwise=listwise)
    model.tuned = replace(model.tuned, calibration=calibration, fusion_for_captions=None)
    model.save(run / "model", overwrite=True)


def write_photos(folder, count, table="photos.tsv", caption="photo {}".format):
    """A table of distinct pictures."""
    folder.mkdir(exist_ok=True)
    for number in range(count):
        picture(number).save(folder / f"{number}.png")
    rows = [f"{number}.png\t{caption(number)}\n" for number in range(count)]
    (folder / table).write_text("filepath\ttitle\n" + "".join(rows))
    return folder / table


def write_shop(folder):
    """A catalogue of 12 products with two photos each."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = ["image,title,sku,colour,size"]
    for n in range(24):
        picture(n).save(folder / f"{n}.png")
        rows.append(f"{n}.png,<b>Shoe</b> {n // 2},p{n // 2},{['red', 'blue', 'green'][n // 2 % 3]},{38 + n // 12}.0")
    (folder / "shop.csv").write_text("\n".join(rows))
    return folder / "shop.csv"


def read_source(*sources, fields=2, **options):
    rows = read_rows(sources, SourceOptions(**options))
    return [(Path(str(row.image)).name, row.caption.strip(), row.split, row.item)[:fields] for row in rows]


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / next(iter(files))


def tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def append(table, *rows):
    table.write_text(table.read_text() + "".join(f"{row}\n" for row in rows))


def read_json(path):
    return json.loads(path.read_text())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launcher(config="two_processes", *options):
    """The start of an `accelerate launch` command."""
    file = ["--config_file", ROOT / f"configs/accelerate/{config}.yaml"] if config else []
    return [sys.executable, "-m", "accelerate.commands.launch", *file, *options, "--main_process_port", free_port()]


def start(*command, **variables):
    """On the CPU and one thread, unless `variables` say otherwise. None unsets one."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1} | variables
    return subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def signal_all(process, number):
    """As a queue does. The launcher puts each rank in a process group of its own."""
    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.send_signal(number)


def finish(process, fails=False, timeout=300):
    """All that it printed."""
    try:
        printed, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        signal_all(process, signal.SIGKILL)
        raise
    assert bool(process.returncode) == fails, printed
    return printed


def launch(script, *arguments, config="two_processes", options=(), fails=False, **variables):
    """`accelerate launch` with real processes."""
    return finish(start(*launcher(config, *options), script, *arguments, **variables), fails)


def weights(run):
    return load_file(run / "model/mapper.safetensors")


def scalars(run):
    """What TensorBoard shows of a run's latest curves: name -> the value at each step."""
    events = EventAccumulator(str(max((run / "tensorboard").iterdir()))).Reload()
    return {
        name: list({event.step: event.value for event in events.Scalars(name)}.values())
        for name in events.Tags()["scalars"]
    }


def trec_eval(qrels, run):
    """Our name for each metric -> each query's value, in percent."""
    scored = pytrec_eval.RelevanceEvaluator(qrels, {"success", "recip_rank", "ndcg_cut", "map"}).evaluate(run)
    return {ours: [100 * scored[query][theirs] for query in qrels] for ours, theirs in TREC_NAMES.items()}
