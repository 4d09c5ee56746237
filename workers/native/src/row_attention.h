// Attention for one token's queries that share a key head. Several take each key and value at once.
#pragma once

#include "simd.h"

namespace {

// Keys and values that lie in one piece.
template <class Number> struct Run {
    const Number *keys, *values;
    long count;
};

struct Heads {
    const float* queries;  // [heads][size]
    float* mixed;          // The same. It is still to be divided by the head's sum.
    float* sums;           // [heads]
    float* scores;         // [heads][stride], with eight places more than there are keys.
    long size, stride;
    float scale;

    Heads after(long count) const {
        return {queries + count * size, mixed + count * size, sums + count, scores, size, stride, scale};
    }
};

template <class T> INLINE Vec8 folded(T value) {
    if constexpr (sizeof(T) == sizeof(Vec8)) {
        return value;
    } else {
        const union {
            T whole;
            Vec8 halves[2];
        } split{value};
        return split.halves[0] + split.halves[1];
    }
}

// The total of each.
template <class T> INLINE Vec8 totals(const T (&sums)[8]) {
    Vec8 pairs[4];
    UNROLLED for (int i = 0; i < 4; i++) pairs[i] =
        _mm256_hadd_ps(folded(sums[2 * i]), folded(sums[2 * i + 1]));
    const Vec8 low = _mm256_hadd_ps(pairs[0], pairs[1]), high = _mm256_hadd_ps(pairs[2], pairs[3]);
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

// It may write up to seven places too many.
template <int HEADS, class T, class Number> void score(const Heads& of, Run<Number> run, float* scores) {
    const long size = of.size;
    for (long first = 0; first < run.count; first += 8) {
        prefetch(run.keys + (first + 16) * size, 8 * size);
        prefetch(run.values + first * size, 8 * size);
        const Number* keys[8];
        UNROLLED for (int i = 0; i < 8; i++) keys[i] = run.keys + least(first + i, run.count - 1) * size;
        Tile<HEADS, 8, T> tile;
        for (long d = 0; d < size; d += sizeof(T) / 4) UNROLLED for (int i = 0; i < 8; i++) {
                const T key = load<T>(keys[i] + d);
                UNROLLED for (int h = 0; h < HEADS; h++) tile.sum[h][i] +=
                    load<T>(of.queries + h * size + d) * key;
            }
        UNROLLED for (int h = 0; h < HEADS; h++) store(scores + h * of.stride + first, totals(tile.sum[h]));
    }
}

// Leaves the exponentials, and gives their sum.
float soften(float* scores, long count, float scale) {
    store(scores + count, all<Vec8>(-__builtin_inff()));
    Vec8 tops = load<Vec8>(scores), sums{};
    for (long i = 8; i < count; i += 8) tops = most(tops, load<Vec8>(scores + i));
    const float top = largest(tops);
    for (long i = 0; i < count; i += 8) {
        const Vec8 share = exponential((load<Vec8>(scores + i) - top) * scale);
        store(scores + i, share);
        sums += share;
    }
    return total(sums);
}

// From feature `d` on, as far as whole tiles reach. Gives the first feature that is left.
template <int HEADS, int VECTORS, class T, class Number>
INLINE long mix(const Heads& of, const float* shares, const Number* values, long count, long d) {
    const long size = of.size, width = sizeof(T) / 4;
    for (; d + width * VECTORS <= size; d += width * VECTORS) {
        Tile<HEADS, VECTORS, T> tile;
        for (long k = 0; k < count; k++)
            tile.each([&](int h, int v, T& sum) INLINED {
                sum += shares[h * of.stride + k] * load<T>(values + k * size + d + width * v);
            });
        tile.each([&](int h, int v, T& sum) INLINED {
            float* to = of.mixed + h * size + d + width * v;
            store(to, load<T>(to) + sum);
        });
    }
    return d;
}

template <int HEADS, class T, class Number>
void add_values(const Heads& of, const float* shares, Run<Number> run) {
    // So few at a time that later features find them in the first-level cache.
    for (long first = 0; first < run.count; first += 32) {
        const Number* values = run.values + first * of.size;
        const long count = least(32L, run.count - first);
        const long done = mix < HEADS, HEADS == 1 && sizeof(T) == 32 ? 8 : 4,
                   T > (of, shares + first, values, count, 0);
        mix<HEADS, 1, T>(of, shares + first, values, count, done);
    }
}

template <int HEADS, class T, class Number>
void attend_heads(Heads of, long heads, Run<Number> before, Run<Number> after) {
    for (; heads >= HEADS; heads -= HEADS, of = of.after(HEADS)) {
        score<HEADS, T>(of, before, of.scores);
        score<HEADS, T>(of, after, of.scores + before.count);
        for (long h = 0; h < HEADS; h++)
            of.sums[h] = soften(of.scores + h * of.stride, before.count + after.count, of.scale);
        memset(of.mixed, 0, 4 * HEADS * of.size);
        add_values<HEADS, T>(of, of.scores, before);
        add_values<HEADS, T>(of, of.scores + before.count, after);
    }
    if constexpr (HEADS > 1) attend_heads<HEADS - 1, T>(of, heads, before, after);
}

// Only AVX-512 has the registers for several heads.
template <class Number> void attend_runs(const Heads& of, long heads, Run<Number> before, Run<Number> after) {
    if constexpr (WIDTH == 16)
        if (of.size % WIDTH == 0) return attend_heads<3, Vec>(of, heads, before, after);
    attend_heads<1, Vec8>(of, heads, before, after);
}

}  // namespace
