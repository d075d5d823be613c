"""`Trainer`, which runs the training loop, and the functions `train` and `dry_run`, which set a run up."""

import copy
import os
import signal
import threading
import time
from collections.abc import Iterator, Set
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object

from elip.data.prepared import PreparedData
from elip.errors import StoppedError
from elip.evaluation.provenance import RUN_RECORD, SEEN_IMAGES, record_images
from elip.model.folders import MODEL_IN_RUN, find_model
from elip.model.kv_store import KVStore
from elip.model.scores import Scores
from elip.recipes import Recipe, guessed_values
from elip.runtime import processes
from elip.runtime.devices import describe_device
from elip.runtime.forecast import Forecast
from elip.runtime.progress import log, progress_bar
from elip.storage import migrations
from elip.storage.card import CARD, is_ours
from elip.storage.outputs import Output, write_versioned
from elip.training.checkpoints import Checkpoints, Tensors, TrainerState, under_prefix, with_prefix
from elip.training.cross_fitting import Estimate
from elip.training.dataloader import PrefetchingDataLoader, StepInputs
from elip.training.fitting import TrainingSplit
from elip.training.forecast import forecast
from elip.training.metrics_logger import MetricsLogger
from elip.training.resume import check_same_run, read_finished_run, set_up_or_resume
from elip.training.run_record import Run
from elip.training.setup import Setup, choose_recipe, describe_training, features_for, note_departures, set_up
from elip.training.step import RankStatus, ScoreOptimizer, StepOutput
from elip.training.validation import Validator
from elip.version import __version__


class Trainer:
    """Trains `setup.model`. It can stop after any step, and resumes from its checkpoint. Every rank has one.

    Args:
        explicit_fields: The settings that the user gave, which a new run records.
        start_time: `time.monotonic()` when the command started.
    """

    def __init__(
        self,
        setup: Setup,
        checkpoints: Checkpoints,
        accelerator: Accelerator,
        *,
        explicit_fields: Set[str],
        start_time: float,
    ) -> None:
        self.setup = setup
        self.data = setup.data
        self.settings = setup.settings
        self.model = setup.model
        self.best_model = setup.model
        """The model to save. It is a separate copy if validation selects among the steps."""
        self.checkpoints = checkpoints
        self.accelerator = accelerator
        self.start_time = start_time
        self.state = TrainerState(
            identity=setup.identity, typed=sorted(explicit_fields), curves=time.strftime("%Y%m%d-%H%M%S")
        )
        self.validator: Validator | None = None
        self.stop_event = threading.Event()

    def train(self) -> bool:
        """Runs the remaining steps and saves the model. Returns False if SIGTERM stopped it, after a checkpoint."""
        tensors = self.load_checkpoint()
        logger = MetricsLogger(self.checkpoints.output.folder, self.state, self.settings, self.accelerator)
        with closing(logger) as self.logger:
            self._build_components(tensors)
            del tensors
            num_steps = self.sampler.num_steps
            title = "Training" if num_steps else None
            with _set_on_sigterm(self.stop_event), progress_bar(title, num_steps, " steps") as bar:
                bar.update(self.state.step)
                if self._is_validation_due():
                    self.validate()
                self.last_checkpoint_time = step_start_time = time.monotonic()
                for inputs in self.data_loader.iterate_from(self.state.step):
                    output = self.train_step(inputs, step_start_time)
                    bar.set_postfix(loss=f"{output.loss:.3f}", refresh=False)
                    bar.update()
                    status = output.mean_status
                    # Checkpoint before validation, which can exceed the scheduler's SIGTERM grace period.
                    if status.stop_requested or status.checkpoint_due or self._is_validation_due():
                        self.save_checkpoint()
                    if status.stop_requested:
                        return False
                    if self._is_validation_due():
                        self.validate()
                    step_start_time = time.monotonic()
        self.save_model()
        return True

    def train_step(self, inputs: StepInputs, step_start_time: float) -> StepOutput:
        """Makes one optimizer step, and logs it. `step_start_time` is when the loop began to wait for `inputs`."""
        data_wait_seconds = time.monotonic() - step_start_time

        def get_status() -> RankStatus:
            # All ranks must stop and checkpoint together, whichever got the signal or has the faster clock.
            return RankStatus(
                stop_requested=self.stop_event.is_set(),
                checkpoint_due=time.monotonic() - self.last_checkpoint_time >= 60 * self.settings.checkpoint_minutes,
                data_wait_seconds=data_wait_seconds,
                pair_count=len(next(iter(inputs.batch.pairs.values())).cells),
            )

        output = self.optimizer.step(self.state.step, inputs, get_status)
        step_seconds = time.monotonic() - step_start_time
        self.state.step += 1
        self.state.step_seconds += step_seconds
        self.state.waiting_seconds += output.mean_status.data_wait_seconds
        metrics = {
            "loss": output.loss,
            "gradient_norm": output.gradient_norm,
            **{f"loss_{name}": loss for name, loss in output.score_losses.items()},
            "learning_rate": output.learning_rate,
            "pairs_per_second": output.mean_status.pair_count * self.accelerator.num_processes / step_seconds,
            "images_per_second": inputs.batch.num_step_images / step_seconds,
            "waiting_share": output.mean_status.data_wait_seconds / step_seconds,
        }
        self.logger.log_scalars("train/{}", metrics, self.state.step)
        return output

    def validate(self) -> None:
        """Fits the fusion on the validation split, and keeps this step's model if it is the one to save."""
        assert self.validator
        state = self.state
        validation, folds = self.validator.run(state.step)
        self.logger.log_scalars("validation/{}", validation.reranked, state.step)
        self.logger.log_scalars("validation/{}_first_stage", validation.first_stage, state.step)
        metric = validation.metric
        caveat = ", with the mix fitted on the same images" if self.settings.fusion == "tuned" else ""
        log.info(
            f"Step {state.step:,}: validation {metric} {validation.reranked[metric]:.1f}, "
            f"first stage {validation.first_stage[metric]:.1f}{caveat}."
        )
        state.validations.append(validation)
        if state.folds and self.settings.selection == "best":
            folds = [max(pair, key=lambda fold: fold.merit) for pair in zip(state.folds, folds, strict=True)]
        state.folds = folds
        if self.selects_best_step and state.saved and validation.merit <= state.saved.merit:
            return
        state.saved = validation
        self.best_model.fusion = validation.fusion
        self.best_model.tuned = validation.tuned
        if self.selects_best_step:
            self.best_model.scores.load_state_dict(self.model.scores.state_dict())
        if state.step < self.sampler.num_steps:
            self.save_model()

    def save_checkpoint(self) -> None:
        self.state.seconds = time.monotonic() - self.start_time
        self.state.cached = gather_object([self.store.history])
        tensors = self.optimizer.state_dict()
        if self.accelerator.is_main_process:
            if self.selects_best_step:
                tensors |= with_prefix("best", self.best_model.scores.state_dict())
            self.logger.flush()
            self.checkpoints.save(self.state, tensors)
        self.last_checkpoint_time = time.monotonic()

    def load_checkpoint(self) -> Tensors:
        """Restores `state` from the newest valid checkpoint, if there is one, and returns its tensors."""
        self.state, tensors = self.checkpoints.resume(self.state, self.accelerator)
        self.start_time -= self.state.seconds
        return tensors

    def save_model(self) -> None:
        """Writes `best_model` to the run's staging directory."""
        if self.state.saved and self.best_model.training:
            estimate = self.estimate_gain()
            metrics = asdict(estimate) if estimate else {}
            self.best_model.training = replace(self.best_model.training, steps=self.state.saved.step, **metrics)
        if self.accelerator.is_main_process:
            output = self.checkpoints.output
            self.best_model.save(output.staging / MODEL_IN_RUN, overwrite=True)
            previous_card = output.folder / MODEL_IN_RUN / CARD
            if not is_ours(previous_card):  # the user has edited it
                previous_card.copy(output.staging / MODEL_IN_RUN / CARD)

    def estimate_gain(self) -> Estimate | None:
        """Returns the cross-validated metrics, or None if there are too few validation images."""
        return self.validator.estimate(self.state.folds) if self.validator and self.state.folds else None

    @property
    def selects_best_step(self) -> bool:
        has_validation = len(self.data.validation_images) > 0
        return self.settings.selection == "best" and has_validation and self.sampler.num_steps > 0

    @property
    def engine_name(self) -> str:
        return self.optimizer.engine.name if self.sampler.num_steps else "none"

    def _is_validation_due(self) -> bool:
        state = self.state
        is_done = bool(state.validations) and state.validations[-1].step == state.step
        return self.validator is not None and state.step in self.sampler.validated_steps and not is_done

    def _build_components(self, tensors: Tensors) -> None:
        """Builds all that the loop uses. Without a checkpoint's `tensors`, it also fits the scores."""
        model = self.model
        features = features_for(self.data, model.backbone, self.checkpoints.folder, self.accelerator)
        self.sampler = sampler = self.setup.sampler(features)
        model.training = describe_training(self.setup, sampler.num_steps)
        self.store = KVStore(model.tower, len(self.data), self.settings.cache_gb)
        # In a single epoch no training image is seen again, so only validation images are cached.
        training_store = self.store if sampler.repeats_images else KVStore(model.tower, 0, budget_gb=0)
        if not tensors:
            for score in model.scores.by_name.values():
                score.fit(TrainingSplit(self.data, features, training_store, self.settings))

        if self.selects_best_step:
            self.best_model = copy.copy(model)
            self.best_model.scores = Scores(model.tower, model.settings)  # on the CPU
            self.best_model.scores.load_state_dict(model.scores.state_dict())
        if sampler.num_steps:  # otherwise every score is already fitted, and only one validation remains
            self.optimizer = ScoreOptimizer(
                scores=model.scores,
                objectives=sampler.objectives,
                store=training_store,
                settings=self.settings,
                num_steps=sampler.num_steps,
                accelerator=self.accelerator,
                first_step=self.state.step,
                state_dict=tensors,
            )
        self.data_loader = PrefetchingDataLoader(self.data, sampler, training_store, model.scores, self.accelerator)
        if len(self.data.validation_images):
            self.validator = Validator(self.data, features, model, self.store, self.settings, self.accelerator)
            self.best_model.domain = self.validator.domain
        self._restore_best_model(tensors)
        if len(self.state.cached) == self.accelerator.num_processes:
            self.store.refill(self.state.cached[self.accelerator.process_index], self.data.images.read)
        self._log_schedule()

    def _restore_best_model(self, tensors: Tensors) -> None:
        if self.state.saved is None:
            return
        self.best_model.fusion = self.state.saved.fusion
        self.best_model.tuned = self.state.saved.tuned
        if self.selects_best_step:
            self.best_model.scores.load_state_dict(under_prefix("best", tensors))
            self.save_model()

    def _log_schedule(self) -> None:
        sampler = self.sampler
        if not sampler.num_steps:
            log.info("These scores need no training steps.")
            return
        rank_count = self.accelerator.num_processes
        ranks = f"{rank_count} processes ({self.engine_name})" if rank_count > 1 else "1 process"
        log.info(f"Training for {sampler.num_steps:,} steps of {sampler.images_per_step:,} images: {ranks}.")


@contextmanager
def _set_on_sigterm(event: threading.Event) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only the main thread may handle signals
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: event.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def train(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: Recipe | None = None,
    *,
    backbone: str | None = None,
    init: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    **changes: Any,
) -> Run:
    """Trains a re-ranker on prepared data, or resumes the same run from its checkpoint.

    Args:
        data: The directory that `prepare` wrote.
        out: The run's directory.
        recipe: By default, the one that prepared `data`.
        backbone: By default the first that exists of: one that the recipe sets in place of its base's, `init`'s, and
            the one that prepared `data`.
        init: A model to fine-tune, as a directory or a hub id.
        trust_code: Allows importing a `module:Class` that `data`, `init` or a checkpoint names.
        overwrite: Replaces a finished run in `out`, or an unfinished one that differs.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if the machine has one.
        **changes: Any setting of the recipe, as in `epochs=1`.

    Returns:
        The record that is also written to run.json.

    Raises:
        StoppedError: If SIGTERM stopped the run. It has written a checkpoint.
        ElipError: If the input is invalid, or `out` holds another run.
    """
    start_time = time.monotonic()
    output = Output(Path(out), (MODEL_IN_RUN, SEEN_IMAGES, RUN_RECORD), overwrite)
    with processes.joined(device) as (accelerator, rank_device):
        run = read_finished_run(output)
        prepared = PreparedData(Path(data))
        recipe = choose_recipe(recipe, changes, prepared, trust_code)
        checkpoints = Checkpoints(output, recipe.keep_checkpoints)
        setup = set_up_or_resume(
            data=prepared,
            recipe=recipe,
            backbone=backbone,
            init=None if init is None else find_model(init),
            trust_code=trust_code,
            device=rank_device,
            checkpoints=checkpoints,
            finished_run=run,
            accelerator=accelerator,
        )
        if run:  # a scheduler may restart a job that had already ended
            check_same_run(run, setup, output)
            return run
        trainer = Trainer(setup, checkpoints, accelerator, explicit_fields=recipe.chosen, start_time=start_time)
        run = _train_and_record(trainer, init)
        last_step = trainer.state.step
        del trainer  # gloo may abort the process at exit if the DDP module outlives this block
    # Inside the block, this error would count as a failure of this rank, and end the others.
    if run is None:
        raise StoppedError(
            f"Stopped by SIGTERM at step {last_step:,}, with a checkpoint. Run the same command to go on."
        )
    return run


def _train_and_record(trainer: Trainer, init: str | os.PathLike[str] | None) -> Run | None:
    """Trains, and moves the model and its record into the run's directory. Returns None if SIGTERM stopped it."""
    setup = trainer.setup
    backbone = setup.model.backbone
    departures = note_departures(setup.recipe, setup.data, backbone)
    is_rank_zero = trainer.accelerator.is_main_process
    output = trainer.checkpoints.output
    with output.staged(keep_on_failure=MODEL_IN_RUN) if is_rank_zero else nullcontext() as staging_directory:
        if not trainer.train():
            return None
        state = trainer.state
        step_count = trainer.sampler.num_steps
        run = Run(
            data=os.fspath(setup.data.folder),
            backbone=backbone.spec.name,
            recipe=setup.recipe.base,
            settings=setup.settings,
            typed=state.typed,
            departures=departures,
            guessed=guessed_values(setup.recipe.base),
            init=None if init is None else os.fspath(init),
            processes=trainer.accelerator.num_processes,
            device=describe_device(backbone.device, backbone.dtype),
            steps=step_count,
            seconds=round(time.monotonic() - trainer.start_time, 1),
            validations=state.validations,
            saved=state.saved,
            engine=trainer.engine_name,
            step_seconds=state.step_seconds / step_count if step_count else None,
            waiting_percent=100 * state.waiting_seconds / state.step_seconds if step_count else None,
            identity=setup.identity,
            held_out=trainer.estimate_gain(),
            elip_version=__version__,
        )
        if staging_directory:
            record_images(staging_directory / SEEN_IMAGES, setup.data, init)
            write_versioned(staging_directory / RUN_RECORD, run, migrations.RUN)
    if is_rank_zero:
        trainer.checkpoints.remove()
    return run


def dry_run(
    data: str | os.PathLike[str],
    recipe: Recipe | None = None,
    *,
    backbone: str | None = None,
    init: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    device: str | None = None,
    **changes: Any,
) -> Forecast:
    """Times a few steps of what `train` would do with the same arguments, and writes nothing."""
    start_time = time.monotonic()
    with processes.joined(device) as (accelerator, rank_device):
        prepared = PreparedData(Path(data))
        recipe = choose_recipe(recipe, changes, prepared, trust_code)
        setup = set_up(prepared, recipe, backbone, None if init is None else find_model(init), trust_code, rank_device)
        log.info(f"Timing a few steps. Processes: {accelerator.num_processes}.")
        return forecast(setup, accelerator, start_time)
