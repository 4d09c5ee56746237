"""What a worker learns of its machine, and how it sets torch and vLLM up for it."""

import os
import stat
from types import SimpleNamespace

import pytest
import torch

from workers.errors import WorkerError
from workers.placement import ray_actors
from workers.runtime import gpu, hardware, usage, vllm_library


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    """On a host of 64 cores."""
    monkeypatch.setattr(hardware, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(hardware, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    return lambda membership, files: write_files(tmp_path, files | {"membership": membership})


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "800000 100000"}, 2),
        # In a container, the host's name for the group does not exist.
        (
            "3:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": 300, "cpu,cpuacct/cpu.cfs_period_us": 100},
            3,
        ),
        ("3:cpu:/\n2:cpuset:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 64),
    ],
)
def test_a_containers_quota_limits_the_cpus(control_groups, membership, files, cpus):
    control_groups(membership, files)
    assert hardware.usable_cpus() == cpus


def test_a_containers_limit_bounds_the_memory(control_groups):
    control_groups("0::/job\n4:memory:/job", {"job/memory.max": "max", "memory/memory.limit_in_bytes": 12345})
    assert hardware.total_memory(torch.device("cpu")) == 12345


@pytest.mark.parametrize(("quota", "threads"), [("max", 6), (1600, 2), (400, 1)])
def test_a_gpu_worker_gets_its_share_of_its_own_nodes_cpus(control_groups, monkeypatch, quota, threads):
    control_groups("0::/", {"cpu.max": f"{quota} 100"})
    nodes = [
        {"NodeID": name, "Resources": {"CPU": cpus, "GPU": 8.0}} for name, cpus in (("a", 8.0), ("b", 48.0))
    ]
    monkeypatch.setattr(ray_actors.ray, "nodes", lambda: nodes)
    monkeypatch.setattr(
        ray_actors.ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "b")
    )
    assert ray_actors._cpus_per_gpu() == threads


@pytest.fixture
def devices(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "_DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(gpu, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda files: write_files(tmp_path, files)


@pytest.mark.parametrize(
    ("files", "is_a_problem"),
    [
        ({"dev/nvidia0": ""}, True),
        ({"pci/1/vendor": "0x10de", "pci/1/class": "0x030200"}, True),
        ({"pci/1/vendor": "0x10de", "pci/1/class": "0x060400"}, False),
        ({"pci/1/vendor": "0x8086", "pci/1/class": "0x030000"}, False),
        ({}, False),
    ],
)
def test_only_an_nvidia_gpu_makes_a_cpu_build_a_problem(devices, monkeypatch, files, is_a_problem):
    devices(files)
    assert ("built without CUDA" in str(gpu.gpu_problem())) == is_a_problem
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu.gpu_problem() is None


def test_a_run_names_an_old_driver_unless_it_asks_for_the_cpu(devices, train, monkeypatch):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    devices({"dev/nvidia0": ""})
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch.cuda, "init", fail)
        for device in ("auto", "cuda"):
            message = train.refused(f"trainer.device={device}")
            assert (
                "driver for CUDA 13.0" in message and "too old" in message and "trainer.device=cpu" in message
            )
    assert train("trainer.device=cpu").series("step") == [1, 2]


@pytest.mark.parametrize(("capability", "is_a_problem"), [((7, 0), True), ((7, 5), False), ((12, 1), False)])
def test_a_gpu_older_than_torchs_kernels_is_a_problem(monkeypatch, capability, is_a_problem):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    assert ("no kernels for the V100" in str(gpu.gpu_problem())) == is_a_problem


def test_segments_are_expandable_unless_the_user_configured_the_allocator(monkeypatch):
    applied = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", applied.append)
    monkeypatch.setattr(os, "environ", {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"})
    gpu.configure_allocator()
    assert not applied and list(os.environ) == ["PYTORCH_ALLOC_CONF"]
    os.environ.clear()
    gpu.configure_allocator()
    assert applied == [os.environ["PYTORCH_CUDA_ALLOC_CONF"]] and "expandable_segments:True" in applied[0]


def test_peaks_leave_out_what_vllm_holds_asleep(monkeypatch):
    counted = SimpleNamespace(now=40, peak=45)
    pool = [
        {"address": 1, "allocated_size": 30, "total_size": 30},
        {"address": 2, "allocated_size": 10, "total_size": 10},
    ]
    for name in ("max_memory_allocated", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda: counted.peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: setattr(counted, "peak", counted.now))
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: pool)
    peaks = usage.GpuPeaks()
    peaks.exclude({1})
    assert peaks.read() == (45, 45)
    counted.peak = 100
    assert peaks.read() == (70, 70)
    peaks.exclude(set())
    assert peaks.read() == (70, 70)
    counted.peak = 75
    assert peaks.read() == (75, 75)


def test_vllms_cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_library, "gettempdir", lambda: tmp_path)
    folder = vllm_library._cache_on_this_node()
    assert folder.parent == tmp_path and stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o777)
    with pytest.raises(WorkerError, match="Others can write"):
        vllm_library._cache_on_this_node()
