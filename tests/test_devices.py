"""Detection of device capabilities."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from wamcli import devices


@pytest.mark.parametrize(
    ("target", "expected_support"),
    [(("cuda", 90), True), (("cuda", 80), True), (("cuda", 75), False), (("hip", "gfx942"), False), (None, False)],
)
def test_can_run_triton_requires_ampere_and_compiler(target, expected_support, monkeypatch):
    def get_current_target():
        if not target:
            raise RuntimeError("Failed to find C compiler")
        return SimpleNamespace(backend=target[0], arch=target[1])

    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=get_current_target))
    monkeypatch.setitem(sys.modules, "triton.runtime", SimpleNamespace(driver=driver))
    monkeypatch.setattr(devices, "use_device", nullcontext)
    assert devices.can_run_triton.__wrapped__(torch.device("cuda")) is expected_support
    assert not devices.can_run_triton.__wrapped__(torch.device("cpu"))
