"""Time the network's stages, the scan kernel against torch loops, and kornia's EfficientLoFTR if it is installed.

    python -m benchmarks.network [--size 832] [--device cpu]

Without --half, everything runs in float32. The measurements are interleaved: every round runs each method once.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from PIL import Image
from skimage.data import stereo_motorcycle

from wamcli.devices import select_device
from wamcli.kernels.scan import run_selective_scan, run_torch_scan
from wamcli.matching.inference import InferenceEngine
from wamcli.network.checkpoint import load_weights
from wamcli.network.registry import find_weights


def run_sequential_scan(
    u: torch.Tensor, delta: torch.Tensor, decay_rate: torch.Tensor, b: torch.Tensor, c: torch.Tensor
) -> torch.Tensor:
    """Compute the recurrence naively, one cell per iteration."""
    state, outputs = torch.zeros_like(decay_rate), []
    for cell_u, cell_delta, cell_b, cell_c in zip(*(x.flatten(0, 2) for x in (u, delta, b, c)), strict=True):
        state = torch.exp(cell_delta[:, None] * decay_rate) * state + (cell_delta * cell_u)[:, None] * cell_b
        outputs.append(state @ cell_c)
    return torch.stack(outputs)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=832)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--half", action="store_true", help="run the wam network in bfloat16")
    arguments = parser.parse_args()
    device, grid_size = select_device(arguments.device), arguments.size // 8
    engine = InferenceEngine(
        *load_weights(find_weights(None).path), device, "bfloat16" if arguments.half else "float32"
    )
    images = [np.array(Image.fromarray(image).resize((8 * grid_size,) * 2)) for image in stereo_motorcycle()[:2]]
    u, delta = torch.rand(2, 1, grid_size, grid_size, 512, device=device)
    b, c = torch.randn(2, 1, grid_size, grid_size, 8, device=device)
    scan_inputs = u, delta, -torch.rand(512, 8, device=device), b, c, u[0, 0, 0], delta[0, 0, 0], False
    durations = defaultdict(list)

    def time_call(name: str, function: Callable[..., Any], *inputs: Any) -> Any:
        start_time, result = time.perf_counter(), function(*inputs)
        if device.type == "cuda":
            torch.cuda.synchronize()
        durations[name].append(time.perf_counter() - start_time)
        return result

    def run_network() -> int:
        encodings = time_call(
            "  encoder", lambda: [engine.encode(image, np.ones((grid_size, grid_size), bool)) for image in images]
        )
        coarse = time_call("  context, coarse matching", engine.match, *encodings, "none", True, True)
        time_call("  fine stage", engine.refine, coarse.encodings, coarse.cell_matches, 0.1)
        return len(coarse.cell_matches)

    baseline = None
    for _ in range(arguments.rounds + 1):
        match_count = time_call("wam, paper's network", run_network)
        if find_spec("kornia"):
            from wamcli.evaluation.baselines import load_baseline

            baseline = baseline or load_baseline("EfficientLoFTR", images, 8 * grid_size, device, match_count)
            time_call("EfficientLoFTR", baseline)
        time_call("scan kernel", run_selective_scan, *scan_inputs)
        time_call("scan, torch by lines", run_torch_scan, *scan_inputs)
        time_call("scan, torch by cells", run_sequential_scan, *scan_inputs[:5])
    print(
        f"{8 * grid_size}x{8 * grid_size} on {device}, {torch.get_num_threads()} threads, "
        f"{match_count} coarse matches; warm medians"
    )
    for name, values in durations.items():
        print(f"{name:28}{1000 * np.median(values[1:]):10.1f} ms")


if __name__ == "__main__":
    main()
