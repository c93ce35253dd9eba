"""The trainable module of staged training: the parameters that each stage updates, and the loss of a batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from wamcli.network.anchor_attention import AnchorCrossAttention
from wamcli.network.architecture import PUBLISHED_ARCHITECTURE, Architecture
from wamcli.network.backbone import ConvNeXtBlock
from wamcli.network.checkpoint import WeightSettings
from wamcli.network.context import FeedForward
from wamcli.network.model import Features, WovenAnchorMatcher, normalize_image
from wamcli.network.woven_mamba import WovenMamba
from wamcli.training.batches import Batch
from wamcli.training.losses import compute_coarse_loss, compute_fine_loss

ENCODER_PREFIXES = (
    *("network.backbone.cnn", "network.backbone.lin_8", "network.coarse_matching"),
    *("log_scale", "no_match_cosine"),
)
CONTEXT_PREFIXES = ("network.kenc", "network.wam")
FINE_PREFIXES = ("network.backbone.lin_4", "network.inter_fpn", "network.fine_enc", "network.fine_matching")


@dataclass(frozen=True, kw_only=True)
class TrainingStage:
    """The defaults train all parameters."""

    trainable_prefixes: tuple[str, ...] = ENCODER_PREFIXES + CONTEXT_PREFIXES + FINE_PREFIXES  # of parameter names
    encoder_loss_weight: float = 0.5  # coarse loss without the context module, which the view search and `fast` skip
    context_loss_weight: float = 1
    fine_loss_weight: float = 0.3
    batch_shapes: tuple[tuple[int, int], ...]  # (crop size in pixels, pairs per CPU process), cycled by step
    learning_rate_factor: float
    fine_loss_interval: int = 1  # steps; the fine feature pyramid takes 40 % of the compute

    def name_metrics(self, values: Tensor) -> dict[str, float]:
        """Key the `values` from `TrainingModule.forward` by their names in the log. The fine ones may be absent."""
        names_and_weights = (
            (("encoder_loss", "encoder_accuracy"), self.encoder_loss_weight),
            (("context_loss", "context_accuracy"), self.context_loss_weight),
            (("fine_loss", "fine_accuracy"), self.fine_loss_weight),
        )
        names = [name for term_names, weight in names_and_weights if weight for name in term_names]
        return dict(zip(names, values.tolist(), strict=False))


STAGES = {
    "encoder": TrainingStage(
        trainable_prefixes=ENCODER_PREFIXES,
        encoder_loss_weight=1,
        context_loss_weight=0,
        fine_loss_weight=0,
        batch_shapes=((256, 3),),
        learning_rate_factor=1.0,
    ),
    "context": TrainingStage(
        trainable_prefixes=ENCODER_PREFIXES + CONTEXT_PREFIXES,
        encoder_loss_weight=0.4,
        fine_loss_weight=0,
        batch_shapes=((256, 3), (320, 2), (256, 3), (448, 1)),
        learning_rate_factor=0.7,
    ),
    "fine": TrainingStage(
        trainable_prefixes=FINE_PREFIXES,
        encoder_loss_weight=0,
        context_loss_weight=0,
        fine_loss_weight=1,
        batch_shapes=((192, 2),),
        learning_rate_factor=1.0,
    ),
    "full": TrainingStage(
        batch_shapes=((256, 3), (320, 2), (256, 3), (320, 2), (448, 1)), learning_rate_factor=0.6, fine_loss_interval=3
    ),
    "large": TrainingStage(batch_shapes=((352, 4), (448, 3), (544, 2)), learning_rate_factor=0.9, fine_loss_interval=3),
    "late": TrainingStage(
        batch_shapes=((320, 3), (448, 2), (352, 2), (544, 1)), learning_rate_factor=0.4, fine_loss_interval=3
    ),
    "joint": TrainingStage(encoder_loss_weight=0.4, batch_shapes=((320, 2), (512, 1)), learning_rate_factor=0.15),
}


@torch.no_grad()
def create_random_network(architecture: Architecture = PUBLISHED_ARCHITECTURE) -> WovenAnchorMatcher:
    """Return a random network whose residual branches output zero, so that enabling them preserves the encoder."""
    network = WovenAnchorMatcher(architecture)
    for name, parameter in network.named_parameters():
        is_branch_output = any(part in name for part in (".out_proj.", ".delta_proj.", ".fc2.", "kenc.encoder.12."))
        if is_branch_output or (name.startswith("backbone") and name.endswith("bias")):
            parameter.zero_()
        elif name.endswith("cluster_temp"):
            parameter.fill_(1.0)
    # Most stem filters start achromatic and zero-mean, because matching needs invariance to color and brightness.
    stem = network.get_parameter("backbone.cnn.downsample_layers.0.0.weight")
    gray_filters = torch.randn(64, 1, 4, 4) * 0.15
    stem[:64] = gray_filters - gray_filters.mean((2, 3), keepdim=True)
    stem[64:] *= 0.3
    network.get_parameter("backbone.cnn.downsample_layers.0.0.bias").normal_(0, 0.03)
    return network


def _drop_context_of_odd_pairs(with_context: Features, encoded: Features) -> Features:
    """The fine stage also follows passes that skip the context module, so it trains on both kinds of features."""
    is_odd = torch.arange(len(encoded.cells), device=encoded.cells.device) % 2 == 1
    return replace(with_context, cells=torch.where(is_odd[:, None, None, None], encoded.cells, with_context.cells))


class TrainingModule(nn.Module):
    """The network, with the learned scale of the cosine similarities and the learned dustbin similarity."""

    def __init__(self, network: WovenAnchorMatcher, settings: WeightSettings) -> None:
        super().__init__()
        self.network = network
        scale = settings.cosine_scale or 16.0
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))
        self.no_match_cosine = nn.Parameter(torch.tensor((settings.no_match_score or 0.6 * scale) / scale))
        self._compute_coarse_loss = compute_coarse_loss

    def serialize(self) -> dict[str, Tensor]:
        """Return all tensors under their keys in the resume file."""
        scalars = {"log_scale": self.log_scale.detach(), "no_match_cosine": self.no_match_cosine.detach()}
        return scalars | self.network.state_dict(prefix="network.")

    @torch.no_grad()
    def restore(self, stored: Mapping[str, Tensor]) -> None:
        """Load the result of `serialize`."""
        self.log_scale.copy_(stored["log_scale"])
        self.no_match_cosine.copy_(stored["no_match_cosine"])
        self.network.load_state_dict(
            {key.removeprefix("network."): value for key, value in stored.items() if key.startswith("network.")}
        )

    def compile_layers(self) -> None:
        """Compile the repeated layers, once per crop size. Compiling the whole network would take many minutes."""
        self._compute_coarse_loss = torch.compile(compute_coarse_loss, dynamic=False)
        for module in self.modules():
            if isinstance(module, (ConvNeXtBlock, WovenMamba, AnchorCrossAttention, FeedForward)):
                module.compile(dynamic=False)

    def unfreeze(self, stage: TrainingStage) -> dict[str, Tensor]:
        """Unfreeze and return the parameters that `stage` trains, and freeze all others."""
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name.startswith(stage.trainable_prefixes))
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def get_trained_parameters(self, batch: Batch) -> list[Tensor]:
        """Return the unfrozen parameters, without those of the fine stage if `batch` has no fine targets."""
        return [
            parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and (batch.fine or not name.startswith(FINE_PREFIXES))
        ]

    def export_settings(self, settings: WeightSettings) -> WeightSettings:
        """Return `settings` with the thresholds and learned scores that inference needs for these weights."""
        scale = self.log_scale.exp().item()
        return replace(
            settings,
            coarse_threshold=0.02,
            fine_threshold=0.05,
            cosine_scale=scale,
            no_match_score=scale * self.no_match_cosine.item(),
            encoder_matches=True,
        )

    def _compute_symmetric_loss(self, pair_features: Sequence[Features], batch: Batch) -> Tensor:
        scale = self.log_scale.exp()
        descriptors0, descriptors1 = (
            self.network.compute_descriptors(features.cells, scale).flatten(1, 2) for features in pair_features
        )
        dustbin_score = scale * self.no_match_cosine
        forward_term = self._compute_coarse_loss(descriptors0, descriptors1, dustbin_score, batch.coarse[0])
        backward_term = self._compute_coarse_loss(descriptors1, descriptors0, dustbin_score, batch.coarse[1])
        return (forward_term + backward_term) / 2

    def forward(self, batch: Batch, stage: TrainingStage) -> tuple[Tensor, Tensor]:
        """Return the weighted loss, and the loss and accuracy of each term in the order of `name_metrics`."""
        features = encoded = tuple(self.network.encode(normalize_image(images)) for images in batch.images)
        weighted_terms: list[tuple[float, Tensor]] = []
        if stage.encoder_loss_weight:
            weighted_terms.append((stage.encoder_loss_weight, self._compute_symmetric_loss(encoded, batch)))
        if stage.context_loss_weight or stage.fine_loss_weight:
            features = self.network.apply_context(*encoded)
        if stage.context_loss_weight:
            weighted_terms.append((stage.context_loss_weight, self._compute_symmetric_loss(features, batch)))
        if stage.fine_loss_weight and batch.fine:
            fine0, fine1 = map(self.network.compute_fine_features, map(_drop_context_of_odd_pairs, features, encoded))
            weighted_terms.append((stage.fine_loss_weight, compute_fine_loss(self.network, fine0, fine1, batch.fine)))
        loss = torch.stack([weight * term[0] for weight, term in weighted_terms]).sum()
        return loss, torch.cat([term for _, term in weighted_terms]).detach()
