"""The published training recipe on MegaDepth: AdamW in float32, by epochs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from wamcli.errors import InputError
from wamcli.evaluation.megadepth import read_scene_indices
from wamcli.evaluation.metrics import compute_auc
from wamcli.evaluation.pose import AUC_THRESHOLDS_DEGREES, score_pose
from wamcli.io.images import read_image
from wamcli.matching.image_pyramid import ImagePyramid
from wamcli.matching.inference import InferenceEngine
from wamcli.matching.reference import match_reference
from wamcli.network.architecture import PUBLISHED_ARCHITECTURE, Architecture
from wamcli.network.checkpoint import WeightSettings, read_tensors, serialize_weights
from wamcli.network.model import WovenAnchorMatcher
from wamcli.network.stored_fields import serialize_fields
from wamcli.training.distributed import DistributedContext, compute_flat_gradient
from wamcli.training.identity import RunIdentity
from wamcli.training.initialization import Initialization
from wamcli.training.outputs import get_epoch_path
from wamcli.training.reference_loss import compute_reference_loss
from wamcli.training.reference_samples import MegaDepthPairs
from wamcli.training.state import Metrics, TrainingState, average_metrics

BEST_EPOCH_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class ReferenceRecipe:
    """The defaults are the published values."""

    image_size: int = field(default=832, metadata={"key": "size"})  # long side, in pixels
    batch_size: int = field(default=8, metadata={"key": "batch"})  # pairs, over all processes
    epoch_count: int = field(default=20, metadata={"key": "epochs"})
    pairs_per_scene: int = field(default=100, metadata={"key": "pairs_a_scene"})  # in each epoch
    warmup_pair_count: int = field(default=116_400, metadata={"key": "warm_up_pairs"})
    seed: int = field(default=66, metadata={"key": "seed"})

    def compute_learning_rate(self, step: int, steps_per_epoch: int) -> float:
        """Linear warmup, then cosine decay by epochs, scaled to be continuous at the end of the warmup."""
        peak_rate, warmup_steps = 1e-4 * self.batch_size / 2, self.warmup_pair_count // self.batch_size
        if step < warmup_steps:
            return peak_rate * step / warmup_steps
        current_factor, initial_factor = (
            1 + math.cos(math.pi * (index // steps_per_epoch) / self.epoch_count) for index in (step, warmup_steps)
        )
        return peak_rate * current_factor / initial_factor


@torch.no_grad()
def create_reference_network(
    backbone_path: Path | None, architecture: Architecture = PUBLISHED_ARCHITECTURE
) -> WovenAnchorMatcher:
    """Initialize as published. `backbone_path` is a ConvNeXt V2 Nano checkpoint; if None, the encoder is random."""
    network = WovenAnchorMatcher(architecture)
    for name, parameter in network.named_parameters():
        in_encoder = name.startswith("backbone.cnn")
        is_zero_bias = name.endswith(("encoder.12.bias", "conv8b.bias")) or (in_encoder and name.endswith("bias"))
        if "delta_proj" in name or is_zero_bias:
            parameter.zero_()
        elif in_encoder and name.endswith("weight") and parameter.dim() > 1:
            nn.init.trunc_normal_(parameter, std=0.02)
        elif "depthwise" in name:
            parameter.normal_(0, 0.001)[..., 1, 1] += 1
        elif "pointwise" in name:
            output_channels = torch.arange(len(parameter))
            parameter.normal_(0, 0.01)[output_channels, output_channels // 4] += 0.5
        elif name.startswith("inter_fpn.conv"):
            # The feature pyramid starts near the identity. Its first convolution averages its two inputs.
            input_count = parameter.shape[1] // len(parameter)
            parameter.normal_(0, 0.01)[..., 1, 1] += torch.eye(len(parameter)).repeat(1, input_count) / input_count
    if backbone_path:
        tensors, expected = read_tensors(backbone_path)[0], network.backbone.cnn.state_dict()
        if any(name not in tensors or tensors[name].shape != value.shape for name, value in expected.items()):
            raise InputError(f"{backbone_path}: not a ConvNeXt V2 Nano checkpoint")
        network.backbone.cnn.load_state_dict({name: tensors[name] for name in expected})
    return network


class ReferenceTrainer:
    def __init__(
        self,
        root: Path,
        index_directory: Path,
        *,
        output_path: Path,
        recipe: ReferenceRecipe,
        initialization: Initialization,
        backbone_path: Path | None,
        device: torch.device,
        identity: RunIdentity,
        overwrite: bool,
    ) -> None:
        """`root` is MegaDepth, and `index_directory` is LoFTR's index of it. An unfinished run is resumed."""
        list_directory = index_directory / "trainvaltest_list"
        self.training_scenes, self.validation_scenes = (
            read_scene_indices(root, list_directory / list_name, index_directory / scene_directory_name)
            for list_name, scene_directory_name in (
                ("train_list.txt", "scene_info_0.1_0.7"),
                ("val_list.txt", "scene_info_val_1500"),
            )
        )
        self.output_path, self.recipe, self.distributed = output_path, recipe, DistributedContext(device)
        plan = [serialize_fields(recipe), *sorted(initialization.ablations)]
        self.state = TrainingState(output_path, plan, identity, overwrite)
        pairs_per_epoch, world_size = len(self.training_scenes) * recipe.pairs_per_scene, self.distributed.world_size
        self.steps_per_epoch = pairs_per_epoch // recipe.batch_size
        if recipe.batch_size % world_size or not self.steps_per_epoch:
            raise InputError(
                f"--batch {recipe.batch_size}: must be a multiple of the process count ({world_size})"
                f" and at most the pairs per epoch ({pairs_per_epoch})"
            )
        torch.manual_seed(recipe.seed)
        network, _ = initialization.create_network(partial(create_reference_network, backbone_path))
        self.engine = InferenceEngine(network, WeightSettings(), self.distributed.device)
        self.optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
        if stored := self.state.load():
            network.load_state_dict(stored["network"])
            self.optimizer.load_state_dict(stored["optimiser"])

    def _sample_batch_keys(self, epoch: int) -> list[list[list[int]]]:
        """Return this rank's (scene index, pair index) keys for each step of `epoch`."""
        rng = np.random.default_rng([self.recipe.seed, epoch])
        keys = [
            (scene_index, pair_index)
            for scene_index, scene in enumerate(self.training_scenes)
            for pair_index in rng.integers(len(scene.pairs), size=self.recipe.pairs_per_scene)
        ]
        shuffled_keys = rng.permutation(keys)[: self.steps_per_epoch * self.recipe.batch_size]
        keys_by_rank = shuffled_keys.reshape(self.steps_per_epoch, self.distributed.world_size, -1, 2)
        return keys_by_rank[:, self.distributed.rank].tolist()

    def _train_epoch(self, epoch: int, update_progress: Callable[[int, int], None]) -> dict[str, float]:
        recipe, distributed, device = self.recipe, self.distributed, self.distributed.device
        torch.manual_seed(recipe.seed + epoch * distributed.world_size + distributed.rank)
        dataset = MegaDepthPairs(self.training_scenes, recipe.image_size)
        loader = distributed.create_loader(dataset, batch_sampler=self._sample_batch_keys(epoch), collate_fn=list)
        parameters, step_metrics = list(self.engine.network.parameters()), []
        for step, cpu_pairs in enumerate(loader, epoch * self.steps_per_epoch):
            self.optimizer.zero_grad()
            pairs = [(view0.to(device), view1.to(device)) for view0, view1 in cpu_pairs]
            loss, metrics = compute_reference_loss(self.engine, pairs)
            distributed.average_gradients(parameters, compute_flat_gradient(loss, parameters), max_grad_norm=0.5)
            self.optimizer.param_groups[0]["lr"] = recipe.compute_learning_rate(step, self.steps_per_epoch)
            self.optimizer.step()
            step_metrics.append(metrics)
            update_progress(step + 1, recipe.epoch_count * self.steps_per_epoch)
        return average_metrics(step_metrics)

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        distributed = self.distributed
        pairs = [scene.make_pose_pair(index) for scene in self.validation_scenes for index in range(len(scene.pairs))]
        errors = torch.zeros(len(pairs), device=distributed.device)
        for index in range(distributed.rank, len(pairs), distributed.world_size):
            image0, image1 = (ImagePyramid(read_image(path), None) for path in pairs[index].images)
            matches = match_reference(self.engine, (image0, image1), self.recipe.image_size, "none")
            errors[index] = score_pose(pairs[index], matches.points0, matches.points1, 0.5)
        all_errors = (distributed.reduce_mean(errors) * distributed.world_size).tolist()
        return {
            f"validation_auc_{threshold}": compute_auc(all_errors, threshold) for threshold in AUC_THRESHOLDS_DEGREES
        }

    def _save_checkpoint(self) -> None:
        """Write the last epoch to `output_path`, and keep the `BEST_EPOCH_COUNT` best epochs beside it."""
        history, network = self.state.history, self.engine.network
        weights = serialize_weights(network, WeightSettings(pairs_seen=int(history[-1]["pairs"])))
        self.state.save(
            {"network": network.state_dict(), "optimiser": self.optimizer.state_dict()},
            {get_epoch_path(self.output_path, len(history)): weights, self.output_path: weights},
        )
        ranked_epochs = sorted(range(len(history)), key=lambda epoch: -float(history[epoch]["validation_auc_10"]))
        for epoch in ranked_epochs[BEST_EPOCH_COUNT:]:
            get_epoch_path(self.output_path, epoch + 1).unlink(missing_ok=True)

    def run(self, report: Callable[[Metrics], None], update_progress: Callable[[int, int], None]) -> list[Metrics]:
        """Train the remaining epochs and return the log. Rank 0 calls `report` after each epoch."""
        with self.distributed.join_process_group():
            for epoch in range(len(self.state.history), self.recipe.epoch_count):
                metrics = self._train_epoch(epoch, update_progress) | self._validate()
                pair_count = (epoch + 1) * self.steps_per_epoch * self.recipe.batch_size
                self.state.history.append({"epoch": epoch + 1, "pairs": pair_count, **metrics})
                if self.distributed.rank == 0:
                    self._save_checkpoint()
                    report(self.state.history[-1])
        if self.distributed.rank == 0:
            self.state.delete_resume_file()
        return self.state.history
