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

// A bfloat16 is the upper half of a float. Kernels store it, and compute in floats.
struct Bfloat {
    unsigned short bits;
    INLINE operator float() const {
        const unsigned wide = unsigned(bits) << 16;
        float value;
        memcpy(&value, &wide, 4);
        return value;
    }
};

template <class Number> constexpr bool IS_BFLOAT = sizeof(Number) == 2;
#ifdef HAS_TILES
template <class Number> constexpr bool TAKES_TILES = IS_BFLOAT<Number>;
#else
template <class Number> constexpr bool TAKES_TILES = false;
#endif

template <class T> struct Bits {
    typedef unsigned Wide __attribute__((vector_size(sizeof(T))));
    typedef unsigned short Narrow __attribute__((vector_size(sizeof(T) / 2)));
};

// The upper halves are the nearest bfloat16s, with ties to even.
template <class T> INLINE auto rounded_bits(T value) {
    using Wide = typename Bits<T>::Wide;
    const Wide bits = (Wide)value;
    return value == value ? bits + 0x7fff + (bits >> 16 & 1) : Wide{} + 0x7fc00000;
}

template <class T = Vec> INLINE T load(const Bfloat* from) {
    const auto narrow = load<typename Bits<T>::Narrow>((const float*)from);
    // GCC would convert each half by itself.
    if constexpr (sizeof(T) == 32) return (T)_mm256_slli_epi32(_mm256_cvtepu16_epi32((__m128i)narrow), 16);
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 64) return (T)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)narrow), 16);
#endif
    return (T)(__builtin_convertvector(narrow, typename Bits<T>::Wide) << 16);
}

template <class T> INLINE void store(Bfloat* to, T value) {
    store((float*)to, __builtin_convertvector(rounded_bits(value) >> 16, typename Bits<T>::Narrow));
}

// Two vectors as one of terms, with `low` first in each.
INLINE Vec paired(Vec low, Vec high) {
#ifdef HAS_BFLOAT16
    const Bits<Vec>::Wide order =
        Bits<Vec>::Wide{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
    asm("vcvtne2ps2bf16 %0, %1, %0\n\tvpermw %0, %2, %0" : "+&v"(low) : "v"(high), "v"(order));
    return low;
#else
    return (Vec)(rounded_bits(low) >> 16 | (rounded_bits(high) & 0xffff0000));
#endif
}

// Gives `call_for` in library.py a kernel's address for each type of number.
#define FOR_BOTH_TYPES(name)                     \
    extern "C" {                                 \
    void* name##_float32 = (void*)name<float>;   \
    void* name##_bfloat16 = (void*)name<Bfloat>; \
    }

template <class Number> INLINE void prefetch(const Number* from, long count) {
    for (long i = 0; i < count; i += 64 / sizeof(Number)) __builtin_prefetch(from + i);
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

// The first `count` numbers of a vector. The other lanes are read as zero, and never written.
struct Span {
    long at, count;
    template <class Number> INLINE Vec of(const Number* row) const {
        if (count == WIDTH) return load(row + at);
        Number whole[WIDTH] = {};
        memcpy(whole, row + at, count * sizeof(Number));
        return load(whole);
    }
    INLINE Vec only(Vec value, Vec spare) const {
        for (long lane = count; lane < WIDTH; lane++) value[lane] = spare[lane];
        return value;
    }
    template <class Number> INLINE void put(Number* row, Vec value) const {
        if (count == WIDTH) return store(row + at, value);
        Number whole[WIDTH];
        store(whole, value);
        memcpy(row + at, whole, count * sizeof(Number));
    }
};

template <class Function> INLINE void each_span(long first, long last, Function function) {
    for (; first + WIDTH <= last; first += WIDTH) function(Span{first, WIDTH});
    if (first < last) function(Span{first, last - first});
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

    // The same where each float's place holds two bfloat16s that are neighbours in the sum.
    INLINE void add_pairs(Operand left, Operand right, long k) {
        T vectors[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) vectors[v] =
            load<T>(right.at + v * right.across + k * right.along);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const auto& pair = *(const Unaligned<unsigned>*)(left.at + r * left.across + k * left.along);
            using Wide = typename Bits<T>::Wide;
            const Wide pairs = Wide{} + pair.value;
            UNROLLED for (int v = 0; v < VECTORS; v++) {
#ifdef HAS_BFLOAT16
                // Compilers have it only from GCC 10 on, and never join the broadcast to it.
                T own = sum[r][v];
                if constexpr (VECTORS == 1)
                    asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(own) : "v"(vectors[v]), "m"(pair));
                else
                    asm("vdpbf16ps %2, %1, %0" : "+v"(own) : "v"(vectors[v]), "v"(pairs));
                sum[r][v] = own;
#else
                sum[r][v] += (T)(pairs & 0xffff0000) * (T)((Wide)vectors[v] & 0xffff0000);
                sum[r][v] += (T)(pairs << 16) * (T)((Wide)vectors[v] << 16);
#endif
            }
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
