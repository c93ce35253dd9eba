"""Serialization of weights: reads and writes safetensors files, and reads the authors' torch checkpoint."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from wamcli.errors import InputError, is_out_of_memory
from wamcli.io.files import write_atomically
from wamcli.network.architecture import PUBLISHED_ARCHITECTURE, Architecture
from wamcli.network.model import WovenAnchorMatcher
from wamcli.network.stored_fields import deserialize_fields, serialize_fields

FORMAT_VERSION = 1
TENSOR_NAME_PREFIX = "matcher."


@dataclass(frozen=True)
class WeightSettings:
    """Inference settings and training totals stored with weights. The defaults describe the authors' checkpoint."""

    # Threshold on the larger of a coarse match's two softmax probabilities. The `paper` preset always uses 0.2.
    coarse_threshold: float = field(default=0.2, metadata={"key": "coarse_threshold"})
    # Threshold on a fine match's dual-softmax probability.
    fine_threshold: float = field(default=0.1, metadata={"key": "fine_threshold"})
    # Coarse scores are cosine similarities times this factor. None selects the paper's scaled dot products.
    cosine_scale: float | None = field(default=None, metadata={"key": "cosine_scale"})
    # The dustbin score in each softmax, which dominates for a cell without a correspondence.
    no_match_score: float | None = field(default=None, metadata={"key": "no_match_score"})
    # Whether the encoder was also trained to match without the context module.
    encoder_matches: bool = field(default=False, metadata={"key": "encoder_matches"})
    stage_core_hours: dict[str, float] = field(default_factory=dict, metadata={"key": "stage_core_hours"})
    pairs_seen: int = field(default=0, metadata={"key": "pairs_seen"})
    stage_gpu_hours: dict[str, float] = field(default_factory=dict, metadata={"key": "stage_gpu_hours"})

    @property
    def uses_reference_recipe(self) -> bool:
        """Whether the weights were trained with the paper's recipe, and so need its thresholds and its fine stage."""
        return self.cosine_scale is None


def serialize_weights(network: WovenAnchorMatcher, settings: WeightSettings) -> bytes:
    """Return the content of a safetensors file with float16 tensors, the settings and the architecture."""
    tensors = {
        TENSOR_NAME_PREFIX + name: value.to("cpu", torch.float16).contiguous()
        for name, value in network.state_dict().items()
    }
    metadata = {"wam_format": str(FORMAT_VERSION), "settings": json.dumps(serialize_fields(settings))}
    metadata["architecture"] = json.dumps(serialize_fields(network.architecture))
    return save(tensors, metadata)


def save_weights(path: Path, network: WovenAnchorMatcher, settings: WeightSettings) -> None:
    write_atomically(path, serialize_weights(network, settings))


def _parse_weights_file(path: Path) -> tuple[dict[str, Tensor], WeightSettings, Architecture]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if not is_safetensors:
        content: Any = torch.load(path, map_location="cpu", weights_only=True)
        return dict(content.get("state_dict", content)), WeightSettings(), PUBLISHED_ARCHITECTURE
    with safe_open(path, "pt") as safetensors_file:
        metadata = safetensors_file.metadata() or {}
        if int(metadata.get("wam_format", FORMAT_VERSION)) > FORMAT_VERSION:
            raise InputError(f"{path}: these weights were written by a newer wam; upgrade to use them")
        names = safetensors_file.keys()
        settings, architecture = (json.loads(metadata.get(key, "{}")) for key in ("settings", "architecture"))
        return (
            {name: safetensors_file.get_tensor(name) for name in names},
            deserialize_fields(WeightSettings, settings),
            deserialize_fields(Architecture, architecture),
        )


def read_tensors(path: Path) -> tuple[dict[str, Tensor], WeightSettings, Architecture]:
    """Return the float32 tensors by name and the metadata of a file in either format. No stored code is executed."""
    try:
        tensors, settings, architecture = _parse_weights_file(path)
        return {name: tensor.float() for name, tensor in tensors.items()}, settings, architecture
    except Exception as error:  # Both readers raise many exception types for an unrelated or corrupt file.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        if isinstance(error, OSError):
            raise InputError(f"{path}: {error.strerror or 'cannot be read as weights'}") from error
        raise InputError(f"{path}: not a safetensors file or a torch checkpoint of plain tensors") from error


def load_weights(path: Path) -> tuple[WovenAnchorMatcher, WeightSettings]:
    """Return the network, in float32 on the CPU, and its settings. All tensor names and shapes must match."""
    tensors, settings, architecture = read_tensors(path)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    with torch.random.fork_rng(devices=[]):
        network = WovenAnchorMatcher(architecture)
    expected_shapes = {TENSOR_NAME_PREFIX + name: tensor.shape for name, tensor in network.state_dict().items()}
    mismatched_names = sorted(
        str(name) for name in expected_shapes.keys() | shapes.keys() if expected_shapes.get(name) != shapes.get(name)
    )
    if mismatched_names:
        raise InputError(
            f"{path}: not WovenAnchor weights: {len(mismatched_names)} tensors differ in name or shape, "
            f"starting with {mismatched_names[0]}"
        )
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path}: the weights contain NaN or infinite values")
    network.load_state_dict({name.removeprefix(TENSOR_NAME_PREFIX): tensor for name, tensor in tensors.items()})
    return network.eval(), settings
