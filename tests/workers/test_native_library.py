"""Building the kernels: the cache, and what a user is told when they cannot be built."""

import re
import shlex
import shutil

import pytest
import torch

from tests.runs import STEADY, assert_close_runs
from tests.workers.native_cases import each_build
from workers.errors import WorkerError
from workers.native import library

# These tests make their own builds, so one kind of the real kernels is enough.
pytestmark = [
    *each_build,
    pytest.mark.parametrize("native_build", [("narrow", 1)], ids=["narrow"], indirect=True),
]
find_kernels = library.kernels.__wrapped__


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A source that compiles at once, and an empty cache."""
    (folder := tmp_path / "some sources").mkdir()
    (folder / "answer.cpp").write_text('extern "C" int answer() { return 1; }')
    monkeypatch.setattr(library, "_SOURCES", folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(library.SWITCH, raising=False)
    return folder


def test_the_real_kernels_build_here():
    assert find_kernels().why_missing == ""


def test_a_build_is_kept_until_a_source_changes(sources, monkeypatch):
    assert find_kernels().library.answer() == 1
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert find_kernels().library.answer() == 1
    (sources / "answer.cpp").write_text('extern "C" int answer() { return 2; }')
    assert find_kernels().library.answer() == 2


@pytest.mark.parametrize("fault", ["no folder", "damaged file"])
def test_an_unusable_cache_costs_only_a_build(sources, tmp_path, monkeypatch, fault):
    other = tmp_path / "other"
    if fault == "no folder":
        other.write_text("")
    else:
        find_kernels()
        (file,) = (shutil.copytree(tmp_path / "cache", other) / "cohort").iterdir()
        file.write_text("cut")
    monkeypatch.setenv("XDG_CACHE_HOME", str(other))
    assert find_kernels().library.answer() == 1


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("CXX", "no-such-compiler", "there is no C++ compiler no-such-compiler; install g++"),
        ("CXX", shlex.join(["c++", "-Danswer=("]), "cannot build them: "),
        ("CXX", "'c++", "there is no C++ compiler"),
    ],
)
def test_the_reason_for_going_without(sources, monkeypatch, name, value, reason):
    monkeypatch.setenv(name, value)
    with pytest.warns(UserWarning, match=re.escape(reason)):
        kernels = find_kernels()
    assert kernels.library is None and reason in kernels.why_missing


def test_an_assembler_without_the_new_instructions_costs_only_bfloat16(sources, monkeypatch):
    (sources / "new.cpp").write_text('#ifdef HAS_BFLOAT16\nasm("no_such_instruction");\n#endif\n')
    monkeypatch.setattr(library, "bfloat16_extensions", lambda target: "-DHAS_BFLOAT16 -DHAS_TILES")
    with pytest.warns(UserWarning, match="In bfloat16, this process runs on torch's.*no_such_instruction"):
        kernels = find_kernels()
    monkeypatch.setattr(library, "kernels", lambda: kernels)
    assert library.serves_dtype(torch.float32)
    assert not library.serves_dtype(torch.bfloat16) and not library.takes_tiles(torch.bfloat16)


@pytest.mark.parametrize(
    ("flags", "is_allowed", "expected"),
    [
        ("", True, ""),
        ("avx512_bf16", True, "-DHAS_BFLOAT16"),
        ("avx512_bf16 amx_bf16", False, "-DHAS_BFLOAT16"),
        ("avx512_bf16 amx_bf16", True, "-DHAS_BFLOAT16 -DHAS_TILES"),
    ],
)
def test_amx_needs_the_processor_and_the_systems_leave(monkeypatch, flags, is_allowed, expected):
    monkeypatch.setattr(library, "_cpu_flags", flags.split)
    monkeypatch.setattr(library, "_may_use_tiles", lambda: is_allowed)
    assert library.bfloat16_extensions(library._TARGETS["AVX512"]) == expected
    assert library.bfloat16_extensions(library._TARGETS["AVX2"]) == ""


def test_the_switch_takes_only_0_and_1(monkeypatch):
    monkeypatch.setenv(library.SWITCH, "0")
    assert find_kernels() == library.Kernels(None, "COHORT_CPU_KERNELS=0")
    monkeypatch.setenv(library.SWITCH, "off")
    with pytest.raises(WorkerError, match="must be 0 or 1, not 'off'"):
        find_kernels()


def test_a_run_without_them_says_why_and_learns_the_same(train, request):
    native = train(STEADY)
    request.getfixturevalue("torch_kernels")
    plain = train(STEADY)
    assert "slower than Cohort's (a test asks for torch's)" in " ".join(plain.out.split())
    assert "CPU kernels" in native.out and "slower" not in native.out
    assert_close_runs(native, plain, train.model)
