"""The staged training loop. Each stage runs for a given wall-clock time."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from wamcli.devices import use_device, uses_cuda_fast_path
from wamcli.kernels.cuda_graphs import CudaGraphCache
from wamcli.kernels.precision import has_native_bfloat16
from wamcli.network.checkpoint import WeightSettings, serialize_weights
from wamcli.network.stored_fields import deserialize_fields, serialize_fields
from wamcli.training.batches import Batch, sample_batch
from wamcli.training.distributed import DistributedContext, compute_flat_gradient
from wamcli.training.identity import RunIdentity
from wamcli.training.initialization import Initialization
from wamcli.training.module import STAGES, TrainingModule, TrainingStage, create_random_network
from wamcli.training.optimizer import compute_learning_rate_factor, create_optimizers
from wamcli.training.pair_sources import PairMixture
from wamcli.training.state import Metrics, TrainingState, average_metrics


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    save_interval_seconds: float = 60
    validation_interval_saves: int = 10
    validation_pair_count: int = 32
    validation_crop_size: int = 384  # pixels
    gpu_batch_factor: int = 8  # batch size on a GPU, relative to a CPU process
    max_step_seconds: float = 30  # Any excess, such as a system suspend, does not count as training time.
    max_grad_norm: float = 1.0


TRAINER_OPTIONS = TrainerOptions()


@dataclass
class _StageProgress:
    stage_index: int = field(default=0, metadata={"key": "stage"})
    elapsed_seconds: float = field(default=0, metadata={"key": "seconds"})
    step: int = field(default=0, metadata={"key": "step"})
    optimizer_states: list[dict[str, Any]] = field(default_factory=list, metadata={"key": "optimisers"})


@dataclass(frozen=True)
class _BatchDataset(Dataset[Batch]):
    """An unbounded sequence of batches, each determined by `seed` and its step."""

    mixture: PairMixture
    stage: TrainingStage
    seed: tuple[int, ...]
    batch_factor: int

    def __getitem__(self, step: int) -> Batch:
        size, pair_count = self.stage.batch_shapes[step % len(self.stage.batch_shapes)]
        rng = np.random.default_rng([*self.seed, step])
        has_fine_loss = bool(self.stage.fine_loss_weight) and step % self.stage.fine_loss_interval == 0
        return sample_batch(rng, self.mixture, size, pair_count * self.batch_factor, has_fine_loss)


def _read_clocks() -> Tensor:
    """Return the wall-clock time and the CPU time of this process, in seconds."""
    return torch.tensor([time.monotonic(), time.process_time()], dtype=torch.float64)


class StagedTrainer:
    def __init__(
        self,
        training_mixture: PairMixture,
        validation_mixture: PairMixture | None,
        *,
        output_path: Path,
        schedule: Sequence[tuple[str, float]],
        initialization: Initialization,
        device: torch.device,
        seed: int,
        identity: RunIdentity,
        overwrite: bool,
    ) -> None:
        """`schedule` lists (stage name, seconds). An unfinished run with the same `output_path` is resumed."""
        self.training_mixture, self.validation_mixture = training_mixture, validation_mixture
        self.output_path, self.schedule, self.seed = output_path, list(schedule), seed
        self.distributed, self.progress = DistributedContext(device), _StageProgress()
        self.state = TrainingState(output_path, [*schedule, *sorted(initialization.ablations)], identity, overwrite)
        torch.manual_seed(seed)
        network, self.settings = initialization.create_network(create_random_network)
        self.module = TrainingModule(network, self.settings).to(self.distributed.device)
        if uses_cuda_fast_path(device):
            self.module.compile_layers()
        if stored := self.state.load():
            self.module.restore(stored["learner"])
            self.progress = deserialize_fields(_StageProgress, stored["position"])
            self.settings = deserialize_fields(WeightSettings, stored["settings"])

    def _compute_loss(self, stage: TrainingStage, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        device = self.distributed.device
        with torch.autocast(device.type, torch.bfloat16, enabled=has_native_bfloat16(device)):
            return self.module(Batch.from_tensors(tensors), stage)

    def _compute_gradient(self, stage: TrainingStage, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat gradient of the parameters that this batch trains, and the metric values."""
        loss, metric_values = self._compute_loss(stage, tensors)
        parameters = self.module.get_trained_parameters(Batch.from_tensors(tensors))
        return compute_flat_gradient(loss, parameters), metric_values

    @torch.no_grad()
    def _validate(self, mixture: PairMixture, stage: TrainingStage) -> dict[str, float]:
        """Compute the training metrics on a fixed set of held-out pairs."""
        rng, has_fine_loss, step_metrics = np.random.default_rng(0), bool(stage.fine_loss_weight), []
        with torch.compiler.set_stance("force_eager"):
            for _ in range(TRAINER_OPTIONS.validation_pair_count):
                batch = sample_batch(rng, mixture, TRAINER_OPTIONS.validation_crop_size, 1, has_fine_loss)
                _, metric_values = self._compute_loss(stage, batch.to_tensors(self.distributed.device))
                step_metrics.append(stage.name_metrics(metric_values))
        return {f"validation_{name}": value for name, value in average_metrics(step_metrics).items()}

    def _save_checkpoint(self, stage_name: str, metrics: dict[str, float], is_stage_end: bool) -> None:
        is_validation_due = is_stage_end or len(self.state.history) % TRAINER_OPTIONS.validation_interval_saves == 0
        if self.validation_mixture and is_validation_due:
            metrics |= self._validate(self.validation_mixture, STAGES[stage_name])
        minutes, pair_count = self.progress.elapsed_seconds / 60, self.settings.pairs_seen
        self.state.history.append({"stage": stage_name, "minutes": minutes, "pairs": pair_count, **metrics})
        settings = self.module.export_settings(self.settings)
        self.state.save(
            {
                "learner": self.module.serialize(),
                "position": serialize_fields(self.progress),
                "settings": serialize_fields(settings),
            },
            {self.output_path: serialize_weights(self.module.network, settings)},
        )

    def _record_step(self, stage_name: str, wall_seconds: float, cpu_seconds: float, pair_count: int) -> None:
        """Advance the stage, and add the step's pairs and compute time to the settings that the weights store."""
        self.progress.elapsed_seconds += wall_seconds
        self.progress.step += 1
        settings, world_size = self.settings, self.distributed.world_size

        def add_time(hours: Mapping[str, float], seconds: float) -> dict[str, float]:
            return {**hours, stage_name: hours.get(stage_name, 0) + seconds * world_size / 3600}

        if self.distributed.uses_gpu:
            settings = replace(settings, stage_gpu_hours=add_time(settings.stage_gpu_hours, wall_seconds))
        else:
            settings = replace(settings, stage_core_hours=add_time(settings.stage_core_hours, cpu_seconds))
        self.settings = replace(settings, pairs_seen=settings.pairs_seen + pair_count * world_size)

    def _run_stage(self, stage_name: str, duration_seconds: float, report: Callable[[Metrics], None]) -> None:
        stage, progress, distributed, options = STAGES[stage_name], self.progress, self.distributed, TRAINER_OPTIONS
        optimizers = create_optimizers(self.module.unfreeze(stage))
        for optimizer, optimizer_state in zip(optimizers, progress.optimizer_states, strict=False):
            optimizer.load_state_dict(optimizer_state)
        seed = self.seed, self.settings.pairs_seen, distributed.rank
        batch_factor = options.gpu_batch_factor if distributed.uses_gpu else 1
        dataset = _BatchDataset(self.training_mixture, stage, seed, batch_factor)
        batches = iter(
            distributed.create_loader(dataset, batch_size=None, sampler=range(1 << 40), pin_memory=distributed.uses_gpu)
        )
        compute_gradient: Callable[..., Sequence[Tensor]] = partial(self._compute_gradient, stage)
        if uses_cuda_fast_path(distributed.device):
            compute_gradient = CudaGraphCache(compute_gradient)
        step_metrics, last_save_seconds, clocks = [], progress.elapsed_seconds, _read_clocks()
        while progress.elapsed_seconds < duration_seconds:
            batch = next(batches)
            self.module.zero_grad()
            with use_device(distributed.device):
                gradient, metric_values = compute_gradient(*batch.to_tensors(distributed.device))
            distributed.average_gradients(self.module.get_trained_parameters(batch), gradient, options.max_grad_norm)
            schedule_factor = compute_learning_rate_factor(progress.elapsed_seconds / duration_seconds, progress.step)
            factor = stage.learning_rate_factor * schedule_factor
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
                optimizer.step()
            step_metrics.append(stage.name_metrics(metric_values))

            # The times are averaged, so that all processes use the same learning rate and stop at the same step.
            clocks, previous_clocks = _read_clocks(), clocks
            durations = (clocks - previous_clocks).float().to(distributed.device)
            wall_seconds, cpu_seconds = distributed.reduce_mean(durations).tolist()
            self._record_step(
                stage_name, min(wall_seconds, options.max_step_seconds), cpu_seconds, len(batch.images[0])
            )
            is_stage_end = progress.elapsed_seconds >= duration_seconds
            if is_stage_end or progress.elapsed_seconds >= last_save_seconds + options.save_interval_seconds:
                if distributed.rank == 0:
                    progress.optimizer_states = [optimizer.state_dict() for optimizer in optimizers]
                    self._save_checkpoint(stage_name, average_metrics(step_metrics), is_stage_end)
                    report(self.state.history[-1])
                last_save_seconds, step_metrics = progress.elapsed_seconds, []

    def run(self, report: Callable[[Metrics], None]) -> list[Metrics]:
        """Train to the end of the schedule. Rank 0 calls `report` after each save, and returns the whole log."""
        cv2.setNumThreads(1)
        if self.distributed.uses_gpu:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
            # Preload before the loader workers fork, so that they share one copy of the data.
            self.training_mixture.preload(self.distributed.worker_count + 1)
        with self.distributed.join_process_group():
            while self.progress.stage_index < len(self.schedule):
                self._run_stage(*self.schedule[self.progress.stage_index], report)
                self.progress = _StageProgress(self.progress.stage_index + 1)
        if self.distributed.rank == 0:
            self.state.delete_resume_file()
        return self.state.history
