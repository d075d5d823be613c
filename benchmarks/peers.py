"""Other ways to get more recall out of the same backbone and the same training data. Part of `benchmarks.transfer`."""

import io
import time
from dataclasses import replace

import numpy as np
import open_clip
import torch
from PIL import Image

from benchmarks.common import ROOT
from elip import Reranker, prepare, train
from elip.backbones.from_open_clip import adapt, load_library_model
from elip.data.features import rows_of
from elip.data.options import SourceOptions
from elip.evaluation.metrics import measure
from elip.evaluation.rankings import Scores, rank
from elip.recipes import load_recipe
from elip.runtime.devices import pick_dtype

NNN_WEIGHTS = (0.0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0)
NNN_NEIGHBOURS = (16, 128, 512)
IMAGES_PER_STEP, LEARNING_RATE, WEIGHT_DECAY = 64, 1e-5, 0.1
WISE_SHARE = 0.5
"""Of the fine-tuned weights in the average, as WiSE-FT's authors recommend."""


def nnn(data, validations, tests):
    """Nearest Neighbor Normalization, with the training captions as its bank. Its settings are swept on validation."""
    bank = rows_of(data.features.texts, data.relevance.all_captions(np.concatenate(data.passes[0])))

    def rankings(own, settings):
        images, texts = own.gallery[:, 0].cpu(), own.queries.embeddings.cpu()
        nearest = (images @ bank.T).topk(min(max(NNN_NEIGHBOURS), len(bank))).values
        for weight, count in settings:
            scores = texts @ images.T - weight * nearest[:, :count].mean(1)
            yield rank(Scores(scores.__getitem__, len(texts)), own.relevance, 1)

    grid = [(weight, count) for weight in NNN_WEIGHTS for count in NNN_NEIGHBOURS]
    recalls = np.mean([[measure(each)["recall@1"] for each in rankings(own, grid)] for own in validations], 0)
    weight, count = best = grid[recalls.argmax()]
    gains = {name: own.gain(next(rankings(own, [best]))) for name, own in tests.items()}
    return {"NNN": {"weight": weight, "neighbours": count, "sets": gains}}


def fine_tuned(data, seconds, tests):
    """Both towers, with open_clip's model and loss, for that many seconds. Then their average with the frozen ones."""
    name, device = data.manifest.backbone.name, next(iter(tests.values())).gallery.device
    (model, tokenizer), preprocessing = load_library_model(name), data.manifest.backbone.preprocessing
    transform = open_clip.image_transform(preprocessing.size, True, preprocessing.mean, preprocessing.std)
    dtype = pick_dtype("auto", device)
    start = {key: value.clone() for key, value in model.state_dict().items()}
    model.to(device).train().requires_grad_()
    decayed, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": decayed, "weight_decay": WEIGHT_DECAY}, {"params": others, "weight_decay": 0}]
    optimizer, loss = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6, fused=True), open_clip.ClipLoss()
    rng, images, steps, began = np.random.default_rng(0), np.concatenate(data.passes[0]), 0, time.perf_counter()
    order = rng.permutation(images)
    while (progress := (time.perf_counter() - began) / seconds) < 1 or not steps:
        batch = order.take(np.arange(min(IMAGES_PER_STEP, len(order))) + steps * IMAGES_PER_STEP, mode="wrap")
        texts = data.texts(np.array([rng.choice(data.relevance.captions_of(image)) for image in batch]))
        pixels = torch.stack([transform(Image.open(io.BytesIO(data.images.read(image)))) for image in batch])
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            value = loss(*model(pixels.to(device), tokenizer(texts).to(device)))
        value.backward()
        for group in optimizer.param_groups:  # a short warm-up and a cosine, both by the clock
            group["lr"] = LEARNING_RATE * min((steps + 1) / 5, (1 + np.cos(np.pi * min(progress, 1))) / 2)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    del optimizer
    tuned, figures = {key: value.clone() for key, value in model.cpu().eval().state_dict().items()}, {}
    for label, share in (("Fine-tuning", 1.0), ("Fine-tuning with WiSE-FT", WISE_SHARE)):
        model.cpu().requires_grad_(False).load_state_dict({key: start[key].lerp(tuned[key], share) for key in start})
        backbone = adapt(name, model, tokenizer).eval()
        backbone.move(device, torch.float32)
        gains = {}
        for own_name, own in tests.items():
            gallery = torch.cat(
                [backbone.encode_images(batch) for batch in own.pixels.split(backbone.images_per_batch)]
            )
            gains[own_name] = own.gain(own.ranked(backbone.encode_text(own.texts).to(device), gallery))
        figures[label] = {"train_seconds": round(seconds), "steps": steps, "sets": gains}
    return figures


def paper(source, out, seconds, tests):
    """The paper's design, with as many steps as fit in that time. Fitting its mix, on few images, is not counted."""
    default = Reranker.load(out / "run")
    recipe = replace(load_recipe(ROOT / "benchmarks/paper_short.yaml"), backbone=default.backbone.spec.name)
    data, run = out / "paper-data", out / "paper-run"
    prepare(source, data, recipe, overwrite=True)
    prepare(source, out / "paper-trial", replace(recipe, validation_share=0), SourceOptions(limit=100), overwrite=True)
    step_seconds = train(out / "paper-trial", run, recipe, max_steps=3, overwrite=True).step_seconds
    trained = train(data, run, recipe, max_steps=max(1, round(seconds / step_seconds)), overwrite=True)
    rows = {}
    for label, model in (("The paper's design", Reranker.load(run)), ("elip, on the same few pairs", default)):
        gains = {name: own.gain(own.reranked(model.fuse(own.queries, own.score(model)))) for name, own in tests.items()}
        rows[label] = {
            "pairs": list(next(iter(tests.values())).ranking.head.shape),
            "fusion": model.fusion,
            "sets": gains,
        }
    rows["The paper's design"] |= {"train_seconds": round(trained.steps * trained.step_seconds), "steps": trained.steps}
    return rows
