"""The public model: load, save, score, rank."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NotRequired, TypedDict

import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
lazy import huggingface_hub

from elip.backbones import (
    Backbone,
    BackboneSpec,
    ImageInput,
    Queries,
    check_same_backbone,
    load_backbone,
)
from elip.backbones.images import stack
from elip.errors import ElipError
from elip.model.calibration import Calibration
from elip.model.folders import CONFIG, DOMAIN, WEIGHTS, ModelConfig, find_model, local_model, read_config
from elip.model.fusion import FIRST_STAGE, Fusion, describe_fusion, fuse
from elip.model.gating import Domain, apply_gates, compute_applied_fractions
from elip.model.pooling import PoolingTower
from elip.model.rescoring import Rescorer
from elip.model.scores import Scores, with_defaults_written_out
from elip.model.tower import PromptedTower
from elip.model.tuning import Tuned
from elip.recipes import ModelSettings
from elip.runtime.progress import read_ahead
from elip.storage import migrations
from elip.storage.card import CARD, Training, card_text, is_ours
from elip.storage.outputs import Output, read_stored, write_text, write_versioned
from elip.storage.written import verify
from elip.text import printable

type Pair = tuple[str, ImageInput] | list[Any]


class Ranked(TypedDict):
    index: int
    corpus_id: int
    """The same, under sentence-transformers' name."""
    score: float
    image: NotRequired[ImageInput]
    text: NotRequired[ImageInput]
    """`image`, under sentence-transformers' key for a document of any modality."""


class Reranker:
    """A frozen backbone, the scores that were trained on it, and their weights in the final score.

    >>> model = Reranker.load("runs/flickr")
    >>> model.rank("a dog catching a ball", ["cat.jpg", "dog.jpg"])[0]["index"]
    1
    """

    model_card_data = SimpleNamespace(set_evaluation_metrics=lambda *_: None)
    """sentence-transformers' evaluators report their figures here. elip's model card holds only its own."""

    def __init__(self, backbone: Backbone, settings: ModelSettings, fusion: Fusion | None = None) -> None:
        """An untrained model. Without a `fusion`, each score has its default weight."""
        self.backbone = backbone
        self.settings = design = with_defaults_written_out(settings, backbone)
        self.tower = (
            PoolingTower(backbone)
            if design.prompt_entry == "pooling"
            else PromptedTower(backbone, design.attention == "readonly", design.prompt_layer or 0)
        )
        self.scores = Scores(self.tower, design).to(backbone.device).eval()
        self.fusion = fusion or {name: score.default_weight for name, score in self.scores.by_name.items()}
        for name in self.fusion.keys() - self.scores.keys():
            raise ElipError(f"The fusion weighs '{name}', which is none of the scores {', '.join(self.scores)}.")
        self.tuned = Tuned()
        self.domain: Domain | None = None
        """Where its training captions lie, if its scores are gated far from them."""
        self.training: Training | None = None
        self.origin: str | None = None
        """The folder or hub id that it was loaded from."""

    @classmethod
    def load(
        cls,
        name: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        precision: str = "auto",
        backbone: str | None = None,
        trust_code: bool = False,
        revision: str | None = None,
        token: str | None = None,
        cache_dir: str | None = None,
    ) -> Reranker:
        """Load a run folder, a model folder or a hub id.

        `backbone` says where the same frozen weights are now, if their folder has moved.
        `trust_code` allows importing the `module:Class` that a model with its own mapper or score names.
        `revision` and `cache_dir` are for a hub id, as in huggingface_hub. `token` is also used for the backbone.
        """
        folder = find_model(name, revision=revision, token=token, cache_dir=cache_dir)
        config = read_config(folder, trust_code)
        loaded = load_backbone(backbone or config.backbone.name, device, precision, config.backbone, token)
        check_same_backbone(config.backbone, loaded.spec, folder)
        # Loading must not use up the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            model = cls(loaded, config.settings, config.fusion)
        model.domain = Domain(loaded.embedding_size) if config.tuned.gates else None
        model.load_weights(folder, [*model.scores, *[DOMAIN] * bool(model.domain)])
        model.tuned, model.training = config.tuned, config.training
        # A chosen revision is remembered by its folder, since the id alone would mean the latest.
        model.origin = os.fspath(Path(name).absolute() if local_model(name) else folder if revision else name)
        return model

    from_pretrained = load

    @classmethod
    def first_stage_only(
        cls,
        backbone: str,
        *,
        device: str | torch.device | None = None,
        precision: str = "auto",
        expected: BackboneSpec | None = None,
        token: str | None = None,
    ) -> Reranker:
        """A model with nothing to train, whose score is the backbone's cosine. The arguments are `load_backbone`'s."""
        loaded = load_backbone(backbone, device, precision, expected, token)
        return cls(loaded, ModelSettings(scores=(FIRST_STAGE,)), {FIRST_STAGE: 1.0})

    def load_weights(self, folder: Path, names: Iterable[str]) -> None:
        """Loads those of the named scores, or of the domain, from a model folder."""
        verify(folder, CONFIG, "Copy the model again.")
        try:
            weights = migrations.model_weights(load_file(folder / WEIGHTS), read_stored(folder / CONFIG)[1])
            for name in names:
                own = {key.partition(".")[2]: value for key, value in weights.items() if key.startswith(f"{name}.")}
                self._stored_parts()[name].load_state_dict(own)
        except (OSError, SafetensorError, RuntimeError) as error:
            problem = " ".join(str(error).split())[:300]
            raise ElipError(f"{folder / WEIGHTS} is damaged or does not fit {CONFIG}: {problem}") from error

    def _stored_parts(self) -> nn.ModuleDict:
        return nn.ModuleDict({**self.scores.by_name, **({DOMAIN: self.domain} if self.domain else {})})

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the scores' weights, a config that names the backbone, and a model card, but no frozen weights."""
        with Output(Path(folder), (WEIGHTS, CONFIG), overwrite).staged() as staging:
            weights = {name: tensor.cpu().contiguous() for name, tensor in self._stored_parts().state_dict().items()}
            save_file(weights, staging / WEIGHTS)
            config = ModelConfig(
                backbone=self.backbone.spec,
                settings=self.settings,
                fusion=self.fusion,
                tuned=self.tuned,
                training=self.training,
            )
            write_versioned(staging / CONFIG, config, migrations.MODEL)
            shutil.copymode(staging / CONFIG, staging / WEIGHTS)  # safetensors would let only its owner read it
        if is_ours(Path(folder, CARD)):
            scores = {name: score.describe() for name, score in self.scores.by_name.items()}
            card = card_text(
                self.backbone.spec.name,
                scores,
                describe_fusion(self.fusion),
                self.training,
                backbone_revision=self.backbone.spec.revision,
                custom_classes=[name for name in (self.settings.mapper, *(self.settings.scores or ())) if ":" in name],
            )
            write_text(Path(folder, CARD), card)

    save_pretrained = save

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Uploads what `save` writes, and returns the commit's URL. Nothing else in elip uploads.

        Raises:
            ElipError: If `private` is True and the repository exists and is public.
        """
        if Path(self.backbone.spec.name).is_absolute():
            raise ElipError(
                f"The backbone is the local folder {self.backbone.spec.name}, which others cannot load. "
                "Load the model with backbone= set to the same weights on the hub."
            )
        api = huggingface_hub.HfApi(token=token)
        with TemporaryDirectory() as folder:
            self.save(folder)
            repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
            # `create_repo` does not change the visibility of an existing repository.
            if private and not api.repo_info(repo_id).private:
                raise ElipError(
                    f"The repository {repo_id} exists and is public, so nothing was uploaded. "
                    "Make it private, choose another repo_id, or pass private=False to publish the model."
                )
            if api.file_exists(repo_id, CARD) and not is_ours(Path(api.hf_hub_download(repo_id, CARD))):
                Path(folder, CARD).unlink()
            return api.upload_folder(repo_id=repo_id, folder_path=folder).commit_url

    def encode_text(self, texts: str | Sequence[str]) -> Tensor:
        """First-stage unit vectors [texts, D], on the CPU. Their product with an image's is the first stage's score."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        return self.backbone.encode_text(_checked_texts(texts))

    def encode_images(self, images: ImageInput | Iterable[ImageInput]) -> Tensor:
        """First-stage unit vectors [images, D], on the CPU. BLIP-2 has [images, 32, D], of which the best counts."""
        backbone = self.backbone
        parts = [backbone.encode_images(pixels).cpu() for pixels in self._pixels(images)]
        return torch.cat([torch.empty(0, backbone.vectors_per_image, backbone.embedding_size), *parts]).squeeze(1)

    def _pixels(self, images: ImageInput | Iterable[ImageInput]) -> Iterator[Tensor]:
        size, load = self.backbone.images_per_batch, self.backbone.spec.preprocessing.load
        pixels = read_ahead(load, map(checked_image, as_images(images)), 2 * size)
        yield from map(stack, batched(pixels, size))

    def queries(self, texts: Sequence[str]) -> Queries:
        return self.backbone.queries(texts, self.encode_text(texts))

    def rescorer(self, queries: Queries, names: Iterable[str] | None = None) -> Rescorer:
        """Computes the named scores, which by default are those with a weight in the final score."""
        return Rescorer({name: self.scores.by_name[name] for name in names or self.fusion}, queries)

    def fuse(self, queries: Queries, scores: Mapping[str, Tensor]) -> Tensor:
        """The final scores [T, k], from what the queries' `rescorer` returned."""
        return fuse(self.fusion, self.apply_gates(scores, self.distances(queries)[:, None]))

    def distances(self, queries: Queries) -> Tensor:
        """[T]: how far each query is from the training captions, where 1 is usual. 0 if the model does not know."""
        return self.domain(queries.embeddings) if self.domain else torch.zeros(len(queries.embeddings))

    def apply_gates(self, scores: Mapping[str, Tensor], distances: Tensor) -> Mapping[str, Tensor]:
        """The scores as the fusion is to weigh them, for queries at those distances."""
        return apply_gates(scores, self.tuned.gates, distances) if FIRST_STAGE in scores else scores

    def compute_applied_fractions(self, queries: Queries) -> Tensor:
        """[T]: how much of the trained model applies to each query, from 0 (the first stage alone) to 1."""
        return compute_applied_fractions(self.fusion, self.tuned.gates, self.distances(queries))

    @property
    def calibration(self) -> Calibration | None:
        return self.tuned.calibration

    @property
    def reranks(self) -> bool:
        """False if its final score is the first stage's."""
        return list(self.fusion) != [FIRST_STAGE]

    def check_calibrated(self) -> Calibration:
        if self.calibration is None:
            raise ElipError(
                "These scores are not calibrated, so they give no probability and allow no --min-score. That needs a "
                "model that this release of `elip train` made from data with validation images."
            )
        return self.calibration

    def probabilities(self, scores: Tensor) -> Tensor:
        """For each of the raw `scores` on its own, the probability that the image is what the query asks for."""
        return self.check_calibrated().compute_pairwise(scores).float()

    @torch.no_grad()
    def score(self, queries: str | Sequence[str], images: ImageInput | Iterable[ImageInput]) -> Tensor:
        """The final score of every pair: [queries, images], on the CPU. Images are paths, bytes or PIL images."""
        texts = [queries] if isinstance(queries, str) else list(queries)
        if not texts:
            return torch.empty(0, len(list(as_images(images))))
        encoded = self.queries(texts)
        distances = self.distances(encoded)[:, None]
        batches = self.score_batches(encoded, images)
        columns = [fuse(self.fusion, self.apply_gates(scores, distances)) for scores in batches]
        return torch.cat([torch.empty(len(texts), 0), *columns], 1)

    def score_batches(self, queries: Queries, images: ImageInput | Iterable[ImageInput]) -> Iterator[dict[str, Tensor]]:
        """For each batch of the images, each score [queries, images] that has a weight."""
        rescore = self.rescorer(queries)
        for pixels in self._pixels(images):
            cache, features = self.tower.encode_and_embed(pixels)
            everything = torch.arange(len(pixels)).expand(len(queries.tokens), -1)
            yield rescore(everything, features, [(list(range(len(pixels))), cache)])

    def predict(
        self,
        inputs: Pair | Sequence[Pair],
        *,
        activation_fn: Callable[[Tensor], Tensor] | None = None,
        convert_to_tensor: bool = False,
        convert_to_numpy: bool = True,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        prompt_name: None = None,
    ) -> Any:
        """The raw score of each (query, image) pair, as sentence-transformers' `CrossEncoder.predict` gives them.

        An image that several pairs hold is encoded once. The last three arguments are accepted and have no effect.
        """
        is_single = len(inputs) > 0 and isinstance(inputs[0], str)
        scores = self._score_pairs([inputs] if is_single else inputs)
        scores = activation_fn(scores) if activation_fn else scores
        found = scores if convert_to_tensor else scores.numpy() if convert_to_numpy else list(scores)
        return found[0] if is_single else found

    def _score_pairs(self, pairs: Sequence[Any]) -> Tensor:
        texts, images, numbers = dict[str, int](), dict[object, tuple[int, ImageInput]](), []
        for number, pair in enumerate(pairs):
            if isinstance(pair, str) or len(pair) != 2 or not isinstance(pair[0], str):
                raise ElipError(f"Pair {number} is not a query and an image. Give pairs such as ('a dog', 'dog.jpg').")
            key = pair[1] if isinstance(pair[1], str | bytes | os.PathLike) else id(pair[1])
            numbers.append((texts.setdefault(pair[0], len(texts)), images.setdefault(key, (len(images), pair[1]))[0]))
        if not numbers:
            return torch.empty(0)
        (query_of_pair, image_of_pair), queries = torch.tensor(numbers).T, self.queries(list(texts))
        rescore, distances, found, start = self.rescorer(queries), self.distances(queries), torch.empty(len(pairs)), 0
        for pixels in self._pixels(image for _, image in images.values()):
            cache, features = self.tower.encode_and_embed(pixels)
            own = (start <= image_of_pair) & (image_of_pair < start + len(pixels))
            batches = [(list(range(len(pixels))), cache)]
            scores = rescore.of_pairs(query_of_pair[own], image_of_pair[own] - start, features, batches)
            found[own] = fuse(self.fusion, self.apply_gates(scores, distances[query_of_pair[own]]))
            start += len(pixels)
        return found

    def rank(
        self,
        query: str,
        documents: Iterable[ImageInput],
        top_k: int | None = None,
        return_documents: bool = False,
        *,
        activation_fn: Callable[[Tensor], Tensor] | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        prompt_name: None = None,
    ) -> list[Ranked]:
        """Scores all `documents`, which are images, and returns the `top_k` best, like `CrossEncoder.rank`.

        As in `predict`, the last three arguments are accepted and have no effect.
        """
        if top_k is not None and top_k < 1:
            raise ElipError(f"top_k must be at least 1, not {top_k}.")
        images = list(as_images(documents)) if return_documents else None
        scores = self.score([query], documents if images is None else images)[0]
        scores = activation_fn(scores) if activation_fn else scores
        indices = scores.argsort(descending=True, stable=True)[:top_k]
        results = []
        for index, score in zip(indices.tolist(), scores[indices].tolist(), strict=True):
            result = Ranked(index=index, corpus_id=index, score=score)
            if images is not None:
                result["image"] = result["text"] = images[index]
            results.append(result)
        return results


def _checked_texts(texts: list[str]) -> list[str]:
    for number, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            raise ElipError(f"Query {number} is {text!r}. Give some words to look for.")
    # Half an emoji, or a byte that the terminal's encoding lacks, would stop a tokenizer.
    return list(map(printable, texts))


def as_images(images: ImageInput | Iterable[ImageInput]) -> Iterable[ImageInput]:
    return [images] if isinstance(images, str | bytes) or not isinstance(images, Iterable) else images


def checked_image(image: ImageInput) -> ImageInput:
    """Pillow opens lazily, and one image listed twice must not be decoded by two threads at once."""
    if isinstance(image, Image.Image):
        with contextlib.suppress(OSError):  # the loader meets the same error, and words it
            image.load()
    elif not isinstance(image, str | bytes | os.PathLike):
        raise ElipError(f"An image must be a path, bytes or a PIL image, not {type(image).__name__}.")
    return image
