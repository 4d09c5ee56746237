"""Compile each build of the C++ kernels into the cache, so that no two test processes compile the same."""

from tests.workers.native_cases import BUILDS, TILED_BUILDS, built_for
from workers.native import library

if __name__ == "__main__" and library.kernels().library:
    for kind, _ in BUILDS + TILED_BUILDS:
        built_for(kind)
