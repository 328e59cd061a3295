"""A slot in shared memory is pinned, which only a GPU can show."""

import tempfile
from pathlib import Path

import pytest
import torch

from tercet.weights.tensor_files import Layout, MappedFile

pytestmark = pytest.mark.gpu


def test_weights_go_to_a_pinned_slot_and_back():
    trained = torch.randn(512, 512, device="cuda")
    received = torch.zeros_like(trained, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = Path(folder) / "model.safetensors"
        Layout.for_tensors({"weight": received}).create(path, reserve=True)
        for_trainer, for_engine = MappedFile(path, trained.device), MappedFile(path, trained.device)
        assert for_trainer.tensors["weight"].is_pinned() and for_engine.tensors["weight"].is_pinned()

        for_trainer.tensors["weight"].copy_(trained, non_blocking=True)
        torch.cuda.synchronize()
        received.copy_(for_engine.tensors["weight"], non_blocking=True)
        assert torch.equal(received, trained.bfloat16())

        for_trainer.close()
        for_engine.close()
        assert not for_engine.tensors["weight"].is_pinned()
