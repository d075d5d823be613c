"""One optimizer step: the forward pass of the trained scores, their losses, and the update."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from elip.errors import ElipError
from elip.losses import ROW_WISE
from elip.model.kv_store import KVStore
from elip.model.scores import Objective, Pairs, Scores
from elip.recipes import TrainSettings
from elip.runtime.devices import send, total
from elip.training.checkpoints import Tensors, under_prefix, with_prefix
from elip.training.dataloader import StepInputs
from elip.training.engines import make_engine
from elip.training.sampler import OwnPairs


class RankStatus(NamedTuple):
    """What a rank tells the others in each step. It shares the step's one reduction, and so costs no extra wait."""

    stop_requested: float = 0.0
    checkpoint_due: float = 0.0
    data_wait_seconds: float = 0.0
    pair_count: float = 0.0


class StepOutput(NamedTuple):
    loss: float
    """The sum of `score_losses`."""
    score_losses: dict[str, float]
    gradient_norm: float
    """Before clipping."""
    learning_rate: float
    mean_status: RankStatus
    """The mean over the ranks, so a flag is above zero if any rank has set it."""


class TrainableModule(nn.Module):
    """Holds every trained parameter, since DDP and DeepSpeed synchronize one module."""

    def __init__(self, scores: Scores, objectives: Mapping[str, Objective]) -> None:
        super().__init__()
        for name in scores.keys() - objectives.keys():
            scores[name].requires_grad_(False)
        self.scores = scores
        self.losses = nn.ModuleDict({name: objective.loss for name, objective in objectives.items()})

    def forward(self, compute_losses: Callable[[], Any] | None) -> Any:
        """DDP and DeepSpeed must see the forward pass, so `compute_losses` is called from here."""
        return build_zero_loss(self) if compute_losses is None else compute_losses()


def build_zero_loss(module: nn.Module) -> Tensor:
    """Returns a zero that depends on every parameter. DDP and ZeRO wait for each one's gradient, even if unused."""
    return 0 * sum((parameter.sum() for parameter in module.parameters()), torch.zeros(()))


def compute_learning_rate(step: int, num_steps: int, settings: TrainSettings) -> float:
    """A function of `step` alone, since Accelerate would advance a scheduler once for each rank."""
    peak_rate = settings.learning_rate or 0
    warmup_steps = min(settings.warmup_steps, num_steps // 10)
    if step < warmup_steps:
        return peak_rate * (step + 1) / warmup_steps
    progress = (step - warmup_steps) / (num_steps - warmup_steps)
    return peak_rate * (1 - progress if settings.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2)


class ScoreOptimizer:
    """Trains the scores that have an objective. Every rank must call each method."""

    def __init__(
        self,
        scores: Scores,
        objectives: Mapping[str, Objective],
        store: KVStore,
        settings: TrainSettings,
        num_steps: int,
        accelerator: Accelerator,
        *,
        first_step: int = 0,
        state_dict: Tensors | None = None,
    ) -> None:
        self.scores = {name: scores.by_name[name] for name in objectives}
        self.store = store
        self.settings = settings
        self.num_steps = num_steps
        self.accelerator = accelerator
        self.backbone = store.tower.backbone
        self.module = TrainableModule(scores, objectives).to(self.backbone.device)
        # ZeRO copies the weights when it is set up, and the moments exist only afterwards.
        if state_dict:
            self.module.load_state_dict(under_prefix("weights", state_dict))
        self.engine = make_engine(self.module, settings, accelerator, first_step)
        self.module.eval()
        if state_dict:
            self.engine.load_moments(state_dict)

    def state_dict(self) -> Tensors:
        """Returns the weights and Adam's moments on rank 0, and an empty dict on the others."""
        moments = self.engine.moments()
        if not moments:
            return {}
        return moments | with_prefix("weights", self.module.state_dict())

    def step(self, step: int, inputs: StepInputs, get_status: Callable[[], RankStatus] = RankStatus) -> StepOutput:
        """Updates the weights. It waits for the device once, at the end, to read the output.

        Args:
            step: The number of steps before this one.
            get_status: Called after the backward pass, so that it sees a signal that arrives during the step.

        Raises:
            ElipError: If the backbone's features, the loss or its gradient are not finite.
        """
        learning_rate = compute_learning_rate(step, self.num_steps, self.settings)
        torch.manual_seed(np.random.SeedSequence([self.settings.seed, step]).generate_state(1)[0])
        with self.backbone.checking_later() as feature_sums:
            self.module.train()
            score_losses = self.engine.module(partial(self._compute_losses, inputs))
            self.module.eval()
        loss = torch.stack(list(score_losses.values())).sum()
        gradient_norm = self.engine.step(loss + build_zero_loss(self.module.losses), learning_rate)

        status = send(np.array(get_status(), np.float32), self.backbone.device)
        sums = self._all_reduce(torch.cat([status, total(status, *feature_sums)[None]]))
        metrics = torch.stack([loss, gradient_norm, *score_losses.values()]).detach()
        values = torch.cat([metrics, sums / self.accelerator.num_processes]).tolist()
        loss_value, norm_value, *score_loss_values = values[: len(metrics)]
        *mean_status, feature_sum = values[len(metrics) :]
        if not math.isfinite(feature_sum):
            raise self.backbone.not_finite()
        if not math.isfinite(loss_value + norm_value):
            raise ElipError(
                f"The loss or its gradient is not finite at step {step + 1}. "
                "Start again with --overwrite and a lower --learning-rate, or with --precision bf16 or fp32."
            )
        return StepOutput(
            loss=loss_value,
            score_losses=dict(zip(score_losses, score_loss_values, strict=True)),
            gradient_norm=norm_value,
            learning_rate=learning_rate,
            mean_status=RankStatus._make(mean_status),
        )

    def _all_reduce(self, values: Tensor) -> Tensor:
        return self.accelerator.reduce(values, "sum") if self.accelerator.num_processes > 1 else values

    def _compute_losses(self, inputs: StepInputs) -> dict[str, Tensor]:
        batch = inputs.batch
        local_matrices = self._score_local_pairs(inputs)
        local_scores = torch.cat(local_matrices)
        local_labels = np.concatenate([pairs.labels.flatten() for pairs in batch.pairs.values()])
        # One all-reduce gives every rank all scores and labels. Only this rank's scores carry a gradient, which is
        # scaled up because DDP and ZeRO average over the ranks.
        local_values = torch.stack([local_scores.detach(), send(local_labels, self.backbone.device)])
        all_scores, all_labels = self._all_reduce(local_values)
        all_scores = all_scores + self.accelerator.num_processes * (local_scores - local_scores.detach())
        sizes = [len(matrix) for matrix in local_matrices]
        losses = {}
        for name, scores, labels in zip(batch.pairs, all_scores.split(sizes), all_labels.split(sizes), strict=True):
            losses[name] = self._compute_loss(name, batch.pairs[name], batch.num_step_images, scores, labels)
        return losses

    def _score_local_pairs(self, inputs: StepInputs) -> list[Tensor]:
        """Returns each score's flattened matrix [captions * group size], which is zero outside this rank's pairs."""
        batch = inputs.batch
        device = self.backbone.device
        kv_cache = None if inputs.pixels is None else self.store.fetch(batch.images.tolist(), inputs.pixels)
        features = None if inputs.features is None else send(inputs.features, device)
        queries = self.backbone.queries_of(inputs.tokens, inputs.embeddings)
        # Every rank draws the same dropout masks here, since none has run a `forward` on its own pairs yet.
        encoded_queries = {}
        for name, local_pairs in batch.pairs.items():
            in_step = torch.from_numpy(local_pairs.rows), len(local_pairs.labels)
            local_queries = queries.select(torch.from_numpy(local_pairs.captions))._replace(in_step=in_step)
            encoded_queries[name] = self.scores[name].encode_queries(local_queries)
        matrices = []
        for name, local_pairs in batch.pairs.items():
            score = self.scores[name]
            encoded_images = score.encode_images(kv_cache if score.needs_kv_cache else features)
            query_indices = torch.from_numpy(local_pairs.query_of_pair)
            image_indices = torch.from_numpy(local_pairs.image_of_pair)
            values = score(encoded_queries[name], encoded_images, Pairs(query_indices, image_indices, device))
            matrix = values.new_zeros(local_pairs.labels.size)
            matrices.append(matrix.index_copy(0, send(local_pairs.cells, device), values))
        return matrices

    def _compute_loss(self, name: str, pairs: OwnPairs, image_count: int, scores: Tensor, labels: Tensor) -> Tensor:
        """`scores` and `labels` are the score's flattened matrices, over all ranks."""
        loss = self.module.losses[name]
        row_count, group_size = pairs.labels.shape
        scores = scores.view(row_count, group_size)
        labels = labels.view(row_count, group_size)
        # A loss that also reads columns needs one for each image, so the groups become blocks on a diagonal.
        if type(loss) not in ROW_WISE and group_size < image_count:
            columns = send(pairs.first_columns[:, None] + np.arange(group_size), self.backbone.device)
            shape = row_count, image_count + group_size
            scores = scores.new_zeros(shape).scatter(1, columns, scores)[:, :image_count]
            labels = labels.new_zeros(shape).scatter(1, columns, labels)[:, :image_count]
        return loss(scores, labels > 0, labels < 0)
