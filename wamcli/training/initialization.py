"""The initial weights of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from wamcli.network.architecture import PUBLISHED_ARCHITECTURE, Architecture
from wamcli.network.checkpoint import WeightSettings, load_weights
from wamcli.network.model import WovenAnchorMatcher


@dataclass(frozen=True)
class Initialization:
    weights_path: Path | None = None  # None: random weights
    ablations: Sequence[str] = ()  # values of --ablate

    def create_network(
        self, network_factory: Callable[[Architecture], WovenAnchorMatcher]
    ) -> tuple[WovenAnchorMatcher, WeightSettings]:
        """Return the initial network and settings. An ablated network copies each stored tensor of matching shape."""
        if self.weights_path is None:
            return network_factory(PUBLISHED_ARCHITECTURE.apply_ablations(self.ablations)), WeightSettings()
        stored, settings = load_weights(self.weights_path)
        if not self.ablations:
            return stored, settings
        network = network_factory(stored.architecture.apply_ablations(self.ablations))
        shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
        compatible = {name: value for name, value in stored.named_parameters() if value.shape == shapes.get(name)}
        network.load_state_dict(compatible, strict=False)
        return network, settings
