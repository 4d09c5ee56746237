"""A checkpoint passes through the host's memory a file at a time."""

import weakref

import torch

from workers.model.files import state


def test_a_save_holds_one_files_tensors_on_the_host_and_reads_back(tmp_path, monkeypatch):
    tensors = {f"weight{i}": torch.randn(size) for i, size in enumerate([100] * 10 + [1000])}
    copies, held = [], []

    def as_from_a_gpu(tensor):
        copy = tensor.clone()
        copies.append(weakref.ref(copy))
        held.append(sum(reference().nbytes for reference in copies if reference() is not None))
        return copy

    with monkeypatch.context() as patch:
        patch.setattr(state, "FILE_BYTES", 1200, raising=False)
        patch.setattr(torch.Tensor, "cpu", as_from_a_gpu)
        # With a GPU, torch would otherwise copy into pinned memory.
        patch.setattr(torch.cuda, "is_available", lambda: True)
        state.write_tensors({"model": tensors}, tmp_path)

    assert held == [400, 800, 1200] * 3 + [400, 4000]
    read = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    state.read_tensors({"model": read}, tmp_path)
    assert all(torch.equal(read[name], tensor) for name, tensor in tensors.items())
