"""Recording one pair's intermediate results: the matches after each stage, and the context module's activations."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wamcli.geometry import get_size, transform_points
from wamcli.matching.correspondences import Correspondences
from wamcli.matching.image_pyramid import ImagePair, ImagePyramid
from wamcli.matching.matcher import Matcher
from wamcli.matching.pipeline import NetworkInput
from wamcli.matching.results import Rejection
from wamcli.matching.stages import StageName
from wamcli.network.anchor_attention import QUADRANTS, AnchorCrossAttention, merge_blocks
from wamcli.network.model import CELL_SIZE
from wamcli.network.woven_mamba import WovenMamba

StageMatches = tuple[StageName, Correspondences]


@dataclass(frozen=True)
class ContextActivations:
    """The activations for one image. Each list has an entry for each layer of its type."""

    pixels: np.ndarray  # (height, width, 3): the network's input, without padding
    query_cell: tuple[int, int]  # (column, row)
    assignments: list[np.ndarray]  # (window offset, anchor, row, column); NaN outside the windows
    receptive_fields: list[np.ndarray]  # (row, column): each cell's influence on the layer's update of the query cell


@dataclass(frozen=True)
class Inspection:
    images: ImagePair
    stages: list[StageMatches]  # in the order of execution, in pyramid pixels
    rejection: Rejection | None
    activations: list[ContextActivations]  # for each image
    window_stride: int  # cells, between the overlapping windows of AnchorCrossAttention

    @property
    def status(self) -> str:
        return f"Not verified: {self.rejection.value}" if self.rejection else "Verified"


def split_by_window_offset(assignment: Tensor, row_count: int, column_count: int) -> np.ndarray:
    """Return `Anchors.assignment` as (window offset, anchor, row, column), with NaN outside the windows.

    The windows of one offset do not overlap, so they give each cell at most one value for each anchor.
    """
    (block_row_count, block_column_count), maps = assignment.shape[1:3], []
    rows, columns = torch.meshgrid(torch.arange(block_row_count), torch.arange(block_column_count), indexing="ij")
    for row_offset, column_offset in QUADRANTS:
        quadrant_rows, quadrant_columns = (rows - row_offset) % 2, (columns - column_offset) % 2
        values = assignment[0].cpu()[rows, columns, 2 * quadrant_rows + quadrant_columns]
        tops, lefts = rows - quadrant_rows, columns - quadrant_columns  # of each block's window
        values[(tops < 0) | (lefts < 0) | (tops > block_row_count - 2) | (lefts > block_column_count - 2)] = torch.nan
        maps.append(merge_blocks(values.mT[None], row_count, column_count)[0].permute(2, 0, 1))
    return torch.stack(maps).numpy()


def compute_receptive_field(
    layer: WovenMamba, x: Tensor, mask: Tensor | None, query_cell: tuple[int, int]
) -> np.ndarray:
    """Return the (rows, columns) gradient norm of the update at `query_cell`, for a (1, rows, columns, channels) `x`.

    The residual path is subtracted, because it would only add the query cell itself.
    """
    column, row = query_cell
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad((layer(x, mask) - x)[0, row, column].square().sum(), x)
    return gradient[0].norm(dim=-1).cpu().numpy()


def _find_query_cell(image: ImagePyramid, network_input: NetworkInput, point: np.ndarray | None) -> tuple[int, int]:
    size = get_size(network_input.pixels)
    input_from_original = network_input.input_from_image @ np.linalg.inv(image.decoded.original_from_pixels)
    input_point = np.divide(size, 2) if point is None else transform_points(input_from_original, point)
    column, row = np.clip((input_point / CELL_SIZE).round(), 0, np.divide(size, CELL_SIZE) - 1).astype(int).tolist()
    return column, row


@torch.no_grad()
def record_activations(matcher: Matcher, images: ImagePair, query_point: np.ndarray | None) -> list[ContextActivations]:
    """Run the context module on the first pass's inputs, and return its activations for each image.

    `query_point` is (x, y) in the original image 0, or None for its center. Image 1 is always queried at its center.
    """
    network, activations, features = matcher.engine.network, [], []
    for image, point in zip(images, (query_point, None), strict=True):
        network_input = matcher.pipeline.make_network_input(image)
        query_cell = _find_query_cell(image, network_input, point)
        activations.append(ContextActivations(network_input.pixels, query_cell, [], []))
        encoded = matcher.engine.encode(network_input.pixels, padded_side=network_input.padded_side).features
        features.append(replace(encoded, cells=encoded.cells.float()))

    calls: list[tuple[torch.nn.Module, tuple]] = []
    hooks = [layer.register_forward_pre_hook(lambda *call: calls.append(call)) for layer in network.wam.layers]
    network.apply_context(*features)
    for hook in hooks:
        hook.remove()

    grid_shapes = [record.pixels[::CELL_SIZE, ::CELL_SIZE].shape[:2] for record in activations]
    mamba_calls = [(layer, inputs) for layer, inputs in calls if isinstance(layer, WovenMamba)]
    for call_index, (mamba, (x, mask)) in enumerate(mamba_calls):  # Each layer is called for image 0, then image 1.
        record, (row_count, column_count) = activations[call_index % 2], grid_shapes[call_index % 2]
        field = compute_receptive_field(mamba, x, mask, record.query_cell)
        record.receptive_fields.append(field[:row_count, :column_count])
    for layer, inputs in calls:
        if isinstance(layer, AnchorCrossAttention):
            for record, grid_shape, x, mask in zip(activations, grid_shapes, inputs[:2], inputs[2:], strict=True):
                record.assignments.append(split_by_window_offset(layer.pool_anchors(x, mask).assignment, *grid_shape))
    return activations


def inspect_pair(matcher: Matcher, image_paths: tuple[Path, Path], query_point: np.ndarray | None = None) -> Inspection:
    """Match two images and record the intermediate results. `query_point` is that of `record_activations`."""
    images = matcher.prepare_image(image_paths[0]), matcher.prepare_image(image_paths[1])
    stages: list[StageMatches] = []

    def record_stage(stage: StageName, matches: Correspondences | None) -> None:
        if matches is not None:
            stages.append((stage, matches))

    rejection = matcher.match_images(images, record_stage).estimate.rejection
    activations = record_activations(matcher, images, query_point)
    return Inspection(images, stages, rejection, activations, matcher.engine.network.architecture.window_size // 2)
