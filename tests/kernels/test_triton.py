"""The Triton kernels: in the interpreter, through the compiler, and on a GPU if one is available."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.helpers import needs_cuda
from tests.kernels.test_scan import assert_scan_matches_reference, make_scan_inputs

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def check_triton_scan(device, shapes):
    from wamcli.kernels.scan_triton import run_triton_scan

    for shape in shapes:
        for vertical in (False, True):
            assert_scan_matches_reference(run_triton_scan, make_scan_inputs(*shape, device=device), vertical)


def check_triton_neighbors(device):
    from wamcli.kernels.similarity import find_neighbors_torch
    from wamcli.kernels.similarity_triton import find_neighbors_triton

    # Products of multiples of 1/4 are exact in any precision and summation order, so ties are exact too.
    descriptors0, descriptors1 = (
        torch.randint(-3, 4, (220, 256), generator=torch.manual_seed(0)).to(device) / 4
    ).split([70, 150])
    descriptors1[140] = descriptors1[3] = descriptors0[5]
    expected, (index, probability) = (
        find_neighbors_torch(descriptors0, descriptors1),
        find_neighbors_triton(descriptors0, descriptors1),
    )
    assert torch.equal(index, expected.index) and index[5] == 3
    torch.testing.assert_close(probability, expected.probability, atol=1e-3, rtol=1e-3)


def compile_triton_kernels():
    import triton
    from triton.backends.compiler import GPUTarget

    from wamcli.kernels import scan_triton, similarity_triton

    for kernel in (
        scan_triton._scan_lines_kernel,
        scan_triton._chain_lines_kernel,
        scan_triton._recompute_states_kernel,
        scan_triton._scan_lines_backward_kernel,
    ):
        types = {
            name: "i32" if annotation is int else "*fp32" for name, annotation in kernel.fn.__annotations__.items()
        }
        constants = {
            name: value
            for name, value in {"block_size": 32, "state_size": 8, "write_output": True}.items()
            if name in types
        }
        signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
        for capability in (80, 90):
            source = triton.compiler.ASTSource(kernel, signature, constants)
            assert triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 1}).asm["cubin"]
    kernel = similarity_triton._find_neighbors_kernel
    types = "*fp16", "*fp16", "*i32", "*fp32", "i32", "i32", "constexpr", "constexpr"
    signature, constants = (
        dict(zip(kernel.arg_names, types, strict=True)),
        {"channels": 256, "tile_size": similarity_triton.TILE_SIZE},
    )
    for capability in (80, 90):
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", capability, 32)).metadata.shared < 99 << 10


def run_in_subprocess(statement, **environment):
    """Triton reads TRITON_INTERPRET once, on import, so every mode needs a new process."""
    command = [sys.executable, "-c", f"from tests.kernels.test_triton import *; {statement}"]
    result = subprocess.run(
        command, env=os.environ | environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


@needs_triton
def test_triton_kernels_match_reference_in_interpreter():
    statement = "check_triton_scan('cpu', [(3, 4, 64), (1, 2, 32)]); check_triton_neighbors('cpu')"
    run_in_subprocess(statement, TRITON_INTERPRET="1")


@needs_triton
def test_triton_kernels_compile_for_ampere_and_hopper(tmp_path):
    run_in_subprocess("compile_triton_kernels()", TRITON_CACHE_DIR=str(tmp_path))


@needs_cuda
@needs_triton
def test_triton_kernels_match_reference_on_cuda():
    check_triton_scan("cuda", [(1, 1), (5, 7), (16, 1), (104, 78, 512)])
    check_triton_neighbors("cuda")


@needs_cuda
@needs_triton
def test_triton_scan_in_bfloat16_is_close_to_float32():
    from wamcli.kernels.scan_triton import run_triton_scan

    u, *other_inputs = inputs = make_scan_inputs(20, 30, device="cuda")
    half_output, float_output = run_triton_scan(u.bfloat16(), *other_inputs, True), run_triton_scan(*inputs, True)
    grad_output = torch.randn_like(float_output)
    gradients = (
        torch.autograd.grad(half_output, inputs, grad_output.bfloat16()),
        torch.autograd.grad(float_output, inputs, grad_output),
    )
    for actual, expected in zip((half_output, *gradients[0]), (float_output, *gradients[1]), strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()
