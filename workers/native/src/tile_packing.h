// Copies of bfloat16 matrices as AMX's factors, padded with zeros to whole pairs of tiles.
#pragma once

#include "tiles.h"

namespace {

typedef Bits<Vec>::Wide Wide;
// A step of a product takes PAIR rows, PAIR columns and PAIR bfloat16s of the sum.
constexpr long PAIR = 2 * TILE, AREA = TILE * TILE;

// Element (i, k) of `count` x `depth` is at[i * across + k * along], and one of the strides is 1.
struct Matrix {
    const Bfloat* at;
    long across, along, count, depth;

    INLINE Matrix part(long i, long most_count, long k, long most_depth) const {
        return {at + i * across + k * along, across, along, least(most_count, count - i),
                least(most_depth, depth - k)};
    }
};

#ifdef __clang__
#define SHUFFLED __builtin_shufflevector
#else
#define SHUFFLED(a, b, ...) __builtin_shuffle(a, b, Wide{__VA_ARGS__})
#endif

INLINE void transpose_tile(Wide (&rows)[TILE]) {
    UNROLLED for (int round = 0; round < 4; round++) {
        Wide next[TILE];
        UNROLLED for (int i = 0; i < 8; i++) {
            next[2 * i] =
                SHUFFLED(rows[i], rows[i + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            next[2 * i + 1] =
                SHUFFLED(rows[i], rows[i + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
        UNROLLED for (int i = 0; i < TILE; i++) rows[i] = next[i];
    }
}

template <bool IS_LEFT> INLINE void pack_whole_tile(const Bfloat* at, long across, long along, float* to) {
    Wide rows[TILE];
    if (along == 1) {
        UNROLLED for (int i = 0; i < TILE; i++) rows[i] = load<Wide>((const float*)(at + i * across));
        if (!IS_LEFT) transpose_tile(rows);
    } else {
        UNROLLED for (int k = 0; k < TILE; k++) rows[k] =
            (Wide)load(at + 2 * k * along) >> 16 | (Wide)load(at + (2 * k + 1) * along);
        if (IS_LEFT) transpose_tile(rows);
    }
    UNROLLED for (int i = 0; i < TILE; i++) store(to + i * TILE, rows[i]);
}

// A packed factor is [pairs of tiles across][steps][2][AREA].
INLINE long place_of_tile(long tile, long step, long steps) {
    return ((tile / 2 * steps + step) * 2 + tile % 2) * AREA;
}

template <bool IS_LEFT> void pack(const Matrix& of, float* packed) {
    const long steps = parts(of.depth, PAIR), tiles = 2 * parts(of.count, PAIR);
    const bool by_rows = of.along == 1;
    for (long outer = 0; outer < (by_rows ? tiles : steps); outer++)
        for (long inner = 0; inner < (by_rows ? steps : tiles); inner++) {
            const long tile = by_rows ? outer : inner, step = by_rows ? inner : outer;
            const Matrix own = of.part(tile * TILE, TILE, step * PAIR, PAIR);
            float* to = packed + place_of_tile(tile, step, steps);
            if (own.count == TILE && own.depth == PAIR) {
                pack_whole_tile<IS_LEFT>(own.at, of.across, of.along, to);
                continue;
            }
            Bfloat padded[TILE * PAIR] = {};
            for (long i = 0; by_rows && i < own.count; i++)
                memcpy(padded + i * PAIR, own.at + i * of.across, 2 * own.depth);
            for (long k = 0; !by_rows && own.count > 0 && k < own.depth; k++)
                memcpy(padded + k * TILE, own.at + k * of.along, 2 * own.count);
            pack_whole_tile<IS_LEFT>(padded, by_rows ? PAIR : 1, by_rows ? 1 : TILE, to);
        }
}

INLINE void store_pair(float* to, Vec low, Vec high) { store(to, low), store(to + TILE, high); }

INLINE void store_pair(Bfloat* to, Vec low, Vec high) {
#ifdef HAS_BFLOAT16
    asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(low) : "v"(high));
    store((float*)to, low);
#else
    store(to, low), store(to + TILE, high);
#endif
}

}  // namespace
