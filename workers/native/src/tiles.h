// Intel's AMX: eight registers, each a tile of 16 rows of 16 terms. A term is a float in a tile of sums, and
// two bfloat16s that are neighbours in the sum in a factor. A left factor is [row][term], and a right one
// [term][column].
#pragma once

#include "simd.h"

constexpr long TILE = 16;

// In assembly, since compilers have these only from GCC 11 on. Tests bring an emulation for other CPUs.
#ifndef EMULATES_TILES
// A thread may use the tiles while this lives. oneDNN gives them other shapes in between.
struct UsingTiles {
    INLINE UsingTiles() {
        static const struct {
            unsigned char palette = 1, reserved[15] = {};
            unsigned short row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
            unsigned char rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
        } shapes;
        asm volatile("ldtilecfg %0" ::"m"(shapes));
    }
    INLINE ~UsingTiles() { asm volatile("tilerelease"); }
};

template <int T> INLINE void clear_tile() { asm volatile("tilezero %%tmm%c0" ::"i"(T)); }

// What is read only once should not push the rest out of the first-level cache.
template <int T, bool IS_READ_ONCE = false> INLINE void load_tile(const float* from, long row) {
    if (IS_READ_ONCE)
        asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(row), "i"(T) : "memory");
    else
        asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(row), "i"(T) : "memory");
}

template <int T> INLINE void store_tile(float* to, long row) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(row), "i"(T) : "memory");
}

template <int SUMS, int LEFT, int RIGHT> INLINE void add_tile_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUMS), "i"(LEFT), "i"(RIGHT));
}
#endif

// A factor's two tiles, the second `apart` floats after the first.
struct Tiles {
    const float* at;
    long apart, row;
};

// The sums of two tiles of rows by COLUMNS tiles of columns, held in registers 0 to 3.
template <int COLUMNS = 2> struct TileSums {
    INLINE TileSums() {
        clear_tile<0>(), clear_tile<2>();
        if (COLUMNS == 2) clear_tile<1>(), clear_tile<3>();
    }

    template <bool LEFT_IS_READ_ONCE, bool RIGHT_IS_READ_ONCE> INLINE void add(Tiles left, Tiles right) {
        load_tile<4, LEFT_IS_READ_ONCE>(left.at, left.row);
        load_tile<6, RIGHT_IS_READ_ONCE>(right.at, right.row);
        add_tile_product<0, 4, 6>();
        if (COLUMNS == 2) {
            load_tile<7, RIGHT_IS_READ_ONCE>(right.at + right.apart, right.row);
            add_tile_product<1, 4, 7>();
        }
        load_tile<5, LEFT_IS_READ_ONCE>(left.at + left.apart, left.row);
        add_tile_product<2, 5, 6>();
        if (COLUMNS == 2) add_tile_product<3, 5, 7>();
    }

    INLINE void take(const float* from, long row) {
        load_tile<0>(from, row);
        if (COLUMNS == 2) load_tile<1>(from + TILE, row);
        load_tile<2>(from + TILE * row, row);
        if (COLUMNS == 2) load_tile<3>(from + TILE * row + TILE, row);
    }

    INLINE void put(float* to, long row) const {
        store_tile<0>(to, row);
        if (COLUMNS == 2) store_tile<1>(to + TILE, row);
        store_tile<2>(to + TILE * row, row);
        if (COLUMNS == 2) store_tile<3>(to + TILE * row + TILE, row);
    }
};
