"""Average checkpoints of one training trajectory, which reduces the gradient noise of small batches.

python -m scripts.mean_weights OUTPUT EARLIER... LATEST
"""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from wamcli.network.checkpoint import load_weights, save_weights


def main(output_path: str, *input_paths: str) -> None:
    networks, all_settings = zip(*(load_weights(Path(path)) for path in input_paths), strict=True)
    states = [network.state_dict() for network in networks]
    networks[-1].load_state_dict({name: torch.stack([state[name] for state in states]).mean(0) for name in states[0]})
    mean_settings = replace(
        all_settings[-1],
        cosine_scale=fmean(settings.cosine_scale for settings in all_settings),
        no_match_score=fmean(settings.no_match_score for settings in all_settings),
    )
    save_weights(Path(output_path), networks[-1], mean_settings)


if __name__ == "__main__":
    main(*sys.argv[1:])
