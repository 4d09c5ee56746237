"""Loading a checkpoint runs no code from it."""

import dataclasses
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING as MemoryFormat

from workers.errors import WorkerError
from workers.model.files.state import read_tensors, transfer, write_tensors


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_tensors_are_read_as_written(tmp_path, dtype):
    written, read = torch.arange(6).reshape(2, 3).to(dtype), torch.zeros(2, 3, dtype=dtype)
    write_tensors({"model": {"weight": written}}, tmp_path)
    read_tensors({"model": {"weight": read}}, tmp_path)
    assert torch.equal(read, written)


def test_an_index_may_name_an_enums_member_but_no_other_attribute(tmp_path, monkeypatch):
    read = torch.zeros(1)
    monkeypatch.setattr(MemoryFormat, "__reduce_ex__", lambda self, _: (getattr, (MemoryFormat, self.name)))
    write_tensors({"weight": torch.ones(1)}, tmp_path / "member")
    read_tensors({"weight": read}, tmp_path / "member")
    assert read.item() == 1

    for arguments in ((MemoryFormat, "__doc__"), (torch.Size, "numel")):
        monkeypatch.setattr(MemoryFormat, "__reduce_ex__", lambda *_, given=arguments: (getattr, given))
        (tmp_path / ".metadata").write_bytes(pickle.dumps(MemoryFormat(0)))
        with pytest.raises(WorkerError, match=f"reads the attribute {arguments[1]}"):
            read_tensors({"weight": read}, tmp_path)


def test_an_index_that_calls_a_function_is_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    with pytest.raises(WorkerError, match="which a checkpoint does not need"):
        read_tensors({"weight": torch.zeros(1)}, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_object_in_place_of_a_tensor_is_refused(tmp_path):
    with transfer("write", tmp_path):
        dcp.save({"weight": Touches(tmp_path / "ran")}, checkpoint_id=tmp_path)
    with pytest.raises(WorkerError, match="BytesStorageMetadata"):
        read_tensors({"weight": torch.zeros(1)}, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    write_tensors({"weight": torch.ones(1)}, tmp_path)
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    for key, place in index.storage_data.items():
        index.storage_data[key] = dataclasses.replace(place, relative_path="../other")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(WorkerError, match="not a plain file of this folder"):
        read_tensors({"weight": torch.zeros(1)}, tmp_path)
