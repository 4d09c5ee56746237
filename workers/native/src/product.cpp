// A product of large matrices. Each thread copies a block of the right one into its own second-level cache,
// and takes the left one past it, a few rows at a time. Any operand may be transposed, at no further cost.
//
// Sums are counted in terms: a float, or two bfloat16s that are neighbours in the sum, in a float's place.
#include "simd.h"

namespace {

// AVX-512 has twice the registers.
constexpr long ROWS = WIDTH == 16 ? 8 : 6, VECTORS = WIDTH == 16 ? 3 : 2, PANEL = VECTORS * WIDTH;
constexpr long DEPTH = WIDTH == 16 ? 288 : 192, COLUMNS = 288;
// A transposed left operand is copied this many rows at a time, so that whole cache lines are used.
constexpr long STRIP = 48;

// Element (i, k) is at[i * across + k * along]. If `along` is 1, each row holds whole terms.
template <class Number> struct Matrix {
    static constexpr long IN_A_TERM = 4 / sizeof(Number);
    const Number* at;
    long across, along, depth;

    INLINE Matrix from(long i, long term) const {
        return {at + i * across + term * IN_A_TERM * along, across, along, depth - term * IN_A_TERM};
    }

    // If `along` is 1.
    INLINE Operand terms() const { return {(const float*)at, across / IN_A_TERM, 1}; }

    // The other two if `across` is 1.
    INLINE void prefetch_term(long term, long count) const {
        for (long k = 0; k < IN_A_TERM; k++) prefetch(from(0, term).at + k * along, count);
    }

    INLINE void copy_first_term(long count, float* to) const {
        if constexpr (IS_BFLOAT<Number>) {
            using Wide = Bits<Vec8>::Wide;
            long i = 0;
            for (; depth > 1 && i + 8 <= count; i += 8)
                store(to + i, (Wide)load<Vec8>(at + i) >> 16 | (Wide)load<Vec8>(at + along + i));
            for (; i < count; i++)
                store(to + i, at[i].bits | (depth > 1 ? unsigned(at[along + i].bits) << 16 : 0));
        } else {
            memcpy(to, at, 4 * count);
        }
    }
};

// Into pieces of [depth][PIECE], padded with zeros. `across` is 1.
template <long PIECE, class Number>
void pack_by_terms(Matrix<Number> matrix, long count, long depth, long ahead, float* packed) {
    const long whole = count / PIECE * PIECE;
    if (whole < count) memset(packed + whole * depth, 0, 4 * PIECE * depth);
    for (long k = 0; k < depth; k++) {
        matrix.prefetch_term(k + ahead, count);
        for (long i = 0; i < whole; i += PIECE)
            matrix.from(i, k).copy_first_term(PIECE, packed + i * depth + k * PIECE);
        if (whole < count)
            matrix.from(whole, k).copy_first_term(count - whole, packed + whole * depth + k * PIECE);
    }
}

// The same, into panels, where the terms lie side by side.
void pack_by_columns(Operand right, long columns, long depth, float* packed) {
    if (columns % PANEL) memset(packed + columns / PANEL * PANEL * depth, 0, 4 * PANEL * depth);
    for (long c = 0; c < columns; c += 8) {
        if (c + 8 < columns)
            for (long i = 8; i < 16; i++) prefetch(right.at + (c + i) * right.across, depth);
        float* to = packed + c / PANEL * PANEL * depth + c % PANEL;
        transpose(right.at + c * right.across, right.across, to, PANEL, least(8L, columns - c), depth);
    }
}

template <class Number> struct Rows {
    Number* at;
    long stride;
    INLINE Number* of(long r, long c) const { return at + r * stride + c; }
};

// A product goes to `out`, with `earlier` added unless that is null.
template <class Out> struct Target {
    Rows<Out> out;
    Rows<float> earlier;
    long rows, columns;
};

// `upcoming` is the next rows of the left operand, or null. Some are fetched with each tile.
template <class Number, class Out> INLINE void multiply_rows(Operand left, const float* packed, long depth,
                                                             const Target<Out>& to, long first,
                                                             Operand upcoming) {
    const long rows = least(ROWS, to.rows - first);
    const Rows<Out> out = to.out;
    const Rows<float> earlier = to.earlier;
    for (long c = 0; c < to.columns; c += PANEL) {
        for (long r = first; r < first + rows; r++) {
            prefetch(out.of(r, c + PANEL - 1), PANEL);
            if (IS_BFLOAT<Out> && earlier.at) prefetch(earlier.of(r, c), PANEL);
        }
        if (upcoming.at)
            for (long r = c / PANEL; r < ROWS; r += COLUMNS / PANEL)
                prefetch(upcoming.at + r * upcoming.across, depth);
        Tile<ROWS, VECTORS> tile;
        const Operand panel{packed + c * depth, WIDTH, PANEL};
#pragma GCC unroll 4
        for (long k = 0; k < depth; k++) {
            prefetch(panel.at + (k + 8) * PANEL, PANEL);
            IS_BFLOAT<Number> ? tile.add_pairs(left, panel, k) : tile.add_term(left, panel, k);
        }
        if (rows == ROWS && c + PANEL <= to.columns) {
            tile.each([&](int r, int v, Vec& sum) INLINED {
                const long row = first + r, column = c + v * WIDTH;
                store(out.of(row, column), earlier.at ? sum + load(earlier.of(row, column)) : sum);
            });
            continue;
        }
        float edge[ROWS][PANEL];
        tile.each([&](int r, int v, Vec& sum) INLINED { store(&edge[r][v * WIDTH], sum); });
        for (long r = 0; r < rows; r++)
            each_span(0, least(PANEL, to.columns - c), [&](Span s) INLINED {
                const Vec sum = load(edge[r] + s.at);
                s.put(out.of(first + r, c), earlier.at ? sum + s.of(earlier.of(first + r, c)) : sum);
            });
    }
}

template <class Number, class Out>
void multiply_block(Matrix<Number> left, const float* packed, long depth, Target<Out> to, float* own) {
    for (long r = 0; r < to.rows; r += ROWS)
        if (left.along == 1) {
            // Rows that lie a power of two apart would push each other out of the first-level cache.
            for (long i = 0; i < ROWS; i++)
                memcpy(own + i * DEPTH, left.from(least(r + i, to.rows - 1), 0).at, 4 * depth);
            multiply_rows<Number>({own, DEPTH, 1}, packed, depth, to, r, left.from(r + ROWS, 0).terms());
        } else {
            if (r % STRIP == 0)
                pack_by_terms<ROWS>(left.from(r, 0), least(STRIP, to.rows - r), depth, 12, own);
            multiply_rows<Number>({own + r % STRIP * depth, 1, ROWS}, packed, depth, to, r, {});
        }
}

long common_divisor(long a, long b) { return b ? common_divisor(b, a % b) : a; }

// out[rows, columns] = left @ right, or else sums += left @ right. Each operand has a stride of 1 in one
// direction.
template <class Number> void product(const Number* left_at, long left_across, long left_along,
                                     const Number* right_at, long right_across, long right_along, Number* out,
                                     float* sums, long rows, long columns, long length, long threads) {
    const Matrix<Number> left{left_at, left_across, left_along, length},
        right{right_at, right_across, right_along, length};
    const long depth = parts(length, left.IN_A_TERM), block_depth = parts(depth, parts(depth, DEPTH));
    const long block_columns = rounded_up(parts(columns, parts(columns, COLUMNS)), PANEL);
    const long across = parts(columns, block_columns);
    // A result is rounded only once, so until then its sums need room of their own.
    const bool needs_room = IS_BFLOAT<Number> && out && block_depth < depth;
    // Rows are split only to give all threads the same work, since each part copies the right block again.
    const long splits = least(threads / common_divisor(across, threads), parts(4 * threads, across));
    const long block_rows = rounded_up(parts(rows, splits), ROWS), down = parts(rows, block_rows);
#pragma omp parallel num_threads(threads)
    {
        Scratch<> packed(block_depth * block_columns), own(STRIP * DEPTH),
            room(needs_room * block_rows * block_columns);
#pragma omp for schedule(dynamic) nowait
        for (long block = 0; block < across * down; block++) {
            const long r = block % down * block_rows, c = block / down * block_columns,
                       start = r * columns + c;
            const long height = least(block_rows, rows - r), width = least(block_columns, columns - c);
            const Rows<float> partial = needs_room ? Rows<float>{room, block_columns}
                                                   : Rows<float>{(out ? (float*)out : sums) + start, columns};
            for (long k = 0; k < depth; k += block_depth) {
                const long count = least(block_depth, depth - k);
                if (right.along == 1)
                    pack_by_columns(right.from(c, k).terms(), width, count, packed);
                else
                    pack_by_terms<PANEL>(right.from(c, k), width, count, 4, packed);
                const Rows<float> earlier = k || sums ? partial : Rows<float>{};
                if (out && k + count == depth)
                    multiply_block(left.from(r, k), packed, count,
                                   Target<Number>{{out + start, columns}, earlier, height, width}, own);
                else
                    multiply_block(left.from(r, k), packed, count,
                                   Target<float>{partial, earlier, height, width}, own);
            }
        }
    }
}

}  // namespace

#ifdef HAS_TILES
// tile_product.cpp has the other.
extern "C" {
void* product_float32 = (void*)product<float>;
}
#else
FOR_BOTH_TYPES(product)
#endif
