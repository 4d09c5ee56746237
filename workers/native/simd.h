// Vectors, and the register tile that every product is made of.
#pragma once

#include <immintrin.h>
#include <omp.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLLED _Pragma("GCC unroll 16")

// WIDTH, the floats in a register, comes from the command line.
typedef float Vec __attribute__((vector_size(4 * WIDTH)));
typedef float Vec8 __attribute__((vector_size(32)));
constexpr long LINE = 16;  // Floats in a cache line.

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T most(T a, T b) { return a > b ? a : b; }
INLINE long parts(long count, long size) { return (count + size - 1) / size; }
INLINE long rounded_up(long count, long size) { return parts(count, size) * size; }

// Not by memcpy, which GCC 9 takes through the stack, at a seventh of the speed.
template <class T> struct __attribute__((packed, may_alias)) Unaligned {
    T value;
};
template <class T = Vec> INLINE T load(const float* from) { return ((const Unaligned<T>*)from)->value; }
template <class T> INLINE void store(float* to, T value) { ((Unaligned<T>*)to)->value = value; }
template <class T = Vec> INLINE T all(float value) { return value - T{}; }

INLINE void prefetch(const float* from, long count) {
    for (long i = 0; i < count; i += LINE) __builtin_prefetch(from + i);
}

// Within two units in the last place. It is 0 below -87 and infinite above 88.4, and keeps a NaN.
template <class T> INLINE T exponential(T x) {
    using Ints = decltype(x < x);
    const T bounded = least(all<T>(89), most(all<T>(-87), x));
    // Adding this leaves a float's nearest integer in its lowest bits.
    const float shifter = 12582912;
    const T shifted = bounded * 1.44269504f + shifter, twos = shifted - shifter;
    const T rest = bounded - twos * 0.693145752f - twos * 1.42860677e-6f;
    T series = rest * (1.f / 5040) + 1.f / 720;
    for (float term : (const float[]){1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
        series = series * rest + term;
    return x < -87 ? T{} : series * (T)(((Ints)shifted + 127) << 23);
}

template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exponential(-x)); }

template <class T> INLINE float total(T value) {
    float sum = 0;
    for (unsigned i = 0; i < sizeof value / 4; i++) sum += value[i];
    return sum;
}

template <class T> INLINE float largest(T value) {
    float top = value[0];
    for (unsigned i = 1; i < sizeof value / 4; i++) top = most(top, value[i]);
    return top;
}

// to[c * to_row + r] = from[r * from_row + c]
INLINE void transpose(const float* from, long from_row, float* to, long to_row, long rows, long columns) {
    const long whole_rows = rows / 8 * 8, whole_columns = columns / 4 * 4;
    for (long r = 0; r < whole_rows; r += 8)
        for (long c = 0; c < whole_columns; c += 4) {
            __m256 in[4];
            UNROLLED for (int i = 0; i < 4; i++) {
                const float* low = from + (r + i) * from_row + c;
                in[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)),
                                             _mm_loadu_ps(low + 4 * from_row), 1);
            }
            const __m256 a = _mm256_unpacklo_ps(in[0], in[1]), b = _mm256_unpacklo_ps(in[2], in[3]);
            const __m256 d = _mm256_unpackhi_ps(in[0], in[1]), e = _mm256_unpackhi_ps(in[2], in[3]);
            float* out = to + c * to_row + r;
            store(out, _mm256_shuffle_ps(a, b, 0x44));
            store(out + to_row, _mm256_shuffle_ps(a, b, 0xee));
            store(out + 2 * to_row, _mm256_shuffle_ps(d, e, 0x44));
            store(out + 3 * to_row, _mm256_shuffle_ps(d, e, 0xee));
        }
    for (long r = whole_columns < columns ? 0 : whole_rows; r < rows; r++)
        for (long c = r < whole_rows ? whole_columns : 0; c < columns; c++)
            to[c * to_row + r] = from[r * from_row + c];
}

// Element (i, k) is at[i * across + k * along], where a product sums over k.
struct Operand {
    const float* at;
    long across, along;
};

// ROWS x VECTORS sums, held in registers. Each is added up in the order of k, whatever the tile's shape.
template <int ROWS, int VECTORS, class T = Vec> struct Tile {
    T sum[ROWS][VECTORS];

    INLINE Tile() {
        each([](int, int, T& own) { own = T{}; });
    }

    template <class Function> INLINE void each(Function function) {
        UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++)
            function(r, v, sum[r][v]);
    }

    // The left operand's elements are single floats, and the right one's are vectors.
    INLINE void add_term(Operand left, Operand right, long k) {
        T vectors[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) vectors[v] =
            load<T>(right.at + v * right.across + k * right.along);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const T factor = all<T>(left.at[r * left.across + k * left.along]);
            UNROLLED for (int v = 0; v < VECTORS; v++) sum[r][v] += factor * vectors[v];
        }
    }

    INLINE void add(Operand left, Operand right, long depth) {
        _Pragma("GCC unroll 4") for (long k = 0; k < depth; k++) add_term(left, right, k);
    }
};

// The calling thread's part of `count` things, in whole units.
struct Share {
    long first, last;
    Share(long count, long unit = 1) {
        const long units = parts(count, unit), thread = omp_get_thread_num(), threads = omp_get_num_threads();
        first = least(count, units * thread / threads * unit);
        last = least(count, units * (thread + 1) / threads * unit);
    }
};

// Working memory, aligned to cache lines and not cleared.
template <class T = float> struct Scratch {
    T* const at;
    explicit Scratch(long count) : at((T*)aligned_alloc(64, rounded_up(most(count, 1L) * sizeof(T), 64))) {
        // No exception can leave a parallel region.
        if (!at) fputs("Cohort's CPU kernels are out of memory.\n", stderr), abort();
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() { free(at); }
    operator T*() const { return at; }
};
