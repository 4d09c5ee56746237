// A product of large matrices. Each thread copies a block of the right one into its own second-level cache,
// and takes the left one past it, a few rows at a time. Any operand may be transposed, at no further cost.
#include "simd.h"

namespace {

constexpr long ROWS = 6, PANEL = 2 * WIDTH, DEPTH = 192, COLUMNS = 288;
// A transposed left operand is copied this many rows at a time, so that whole cache lines are used.
constexpr long STRIP = 8 * ROWS;

// Into panels of [depth][PANEL], padded with zeros.
void pack_right(Operand right, long columns, long depth, float* packed) {
    if (columns % PANEL) memset(packed + columns / PANEL * PANEL * depth, 0, 4 * PANEL * depth);
    if (right.along == 1) {
        for (long c = 0; c < columns; c += 8) {
            if (c + 8 < columns)
                for (long i = 8; i < 16; i++) prefetch(right.at + (c + i) * right.across, depth);
            float* to = packed + c / PANEL * PANEL * depth + c % PANEL;
            transpose(right.at + c * right.across, right.across, to, PANEL, least(8L, columns - c), depth);
        }
        return;
    }
    const long whole = columns / PANEL * PANEL;
    for (long k = 0; k < depth; k++) {
        const float* row = right.at + k * right.along;
        prefetch(row + 4 * right.along, columns);
        for (long c = 0; c < whole; c += PANEL) memcpy(packed + c * depth + k * PANEL, row + c, 4 * PANEL);
        if (whole < columns) memcpy(packed + whole * depth + k * PANEL, row + whole, 4 * (columns - whole));
    }
}

// Into pieces of [depth][ROWS].
void pack_transposed_left(Operand left, long rows, long depth, float* packed) {
    const long whole = rows / ROWS * ROWS;
    if (whole < rows) memset(packed + whole * depth, 0, 4 * ROWS * depth);
    for (long k = 0; k < depth; k++) {
        const float* column = left.at + k * left.along;
        prefetch(column + 12 * left.along, STRIP);
        for (long r = 0; r < whole; r += ROWS) memcpy(packed + r * depth + k * ROWS, column + r, 4 * ROWS);
        if (whole < rows) memcpy(packed + whole * depth + k * ROWS, column + whole, 4 * (rows - whole));
    }
}

struct Target {
    float* at;
    long row, rows, columns;
    bool adds;
};

// `upcoming` is the next rows of the left operand, or null. One is fetched with each tile.
INLINE void multiply_rows(Operand left, const float* packed, long depth, Target out, Operand upcoming) {
    for (long c = 0; c < out.columns; c += PANEL) {
        for (long r = 0; r < out.rows; r++) prefetch(out.at + r * out.row + c + PANEL - 1, PANEL);
        if (upcoming.at && c < ROWS * PANEL) prefetch(upcoming.at + c / PANEL * upcoming.across, depth);
        Tile<ROWS, 2> tile;
        const Operand panel{packed + c * depth, WIDTH, PANEL};
#pragma GCC unroll 4
        for (long k = 0; k < depth; k++) {
            __builtin_prefetch(panel.at + (k + 8) * PANEL);
            tile.add_term(left, panel, k);
        }
        if (out.rows == ROWS && c + PANEL <= out.columns) {
            tile.each([&](int r, int v, Vec& sum) {
                float* to = out.at + r * out.row + c + v * WIDTH;
                store(to, out.adds ? sum + load(to) : sum);
            });
            continue;
        }
        float edge[ROWS][PANEL];
        tile.each([&](int r, int v, Vec& sum) { store(&edge[r][v * WIDTH], sum); });
        for (long r = 0; r < out.rows; r++)
            for (long i = 0; i < least(PANEL, out.columns - c); i++) {
                float& to = out.at[r * out.row + c + i];
                to = out.adds ? edge[r][i] + to : edge[r][i];
            }
    }
}

void multiply_block(Operand left, const float* packed, long depth, Target out, float* own) {
    for (long r = 0; r < out.rows; r += ROWS) {
        const Target part{out.at + r * out.row, out.row, least(ROWS, out.rows - r), out.columns, out.adds};
        if (left.along == 1) {
            // Rows that lie a power of two apart would push each other out of the first-level cache.
            for (long i = 0; i < ROWS; i++)
                memcpy(own + i * DEPTH, left.at + least(r + i, out.rows - 1) * left.across, 4 * depth);
            const Operand upcoming{left.at + (r + ROWS) * left.across, left.across, 1};
            multiply_rows({own, DEPTH, 1}, packed, depth, part, upcoming);
        } else {
            if (r % STRIP == 0)
                pack_transposed_left({left.at + r, 1, left.along}, least(STRIP, out.rows - r), depth, own);
            multiply_rows({own + r % STRIP * depth, 1, ROWS}, packed, depth, part, {});
        }
    }
}

long common_divisor(long a, long b) { return b ? common_divisor(b, a % b) : a; }

}  // namespace

// out[rows, columns] = left @ right, or += with `adds`. Each operand has a stride of 1 in one direction.
extern "C" void product(const float* left, long left_across, long left_along, const float* right,
                        long right_across, long right_along, float* out, long rows, long columns, long depth,
                        long adds, long threads) {
    const long block_depth = parts(depth, parts(depth, DEPTH));
    const long block_columns = rounded_up(parts(columns, parts(columns, COLUMNS)), PANEL);
    const long across = parts(columns, block_columns);
    // Rows are split only to give all threads the same work, since each part copies the right block again.
    const long splits = least(threads / common_divisor(across, threads), parts(4 * threads, across));
    const long block_rows = rounded_up(parts(rows, splits), ROWS), down = parts(rows, block_rows);
#pragma omp parallel num_threads(threads)
    {
        Scratch<> packed(block_depth * block_columns), own(STRIP * DEPTH);
#pragma omp for schedule(dynamic) nowait
        for (long block = 0; block < across * down; block++) {
            const long r = block % down * block_rows, c = block / down * block_columns;
            Target target{out + r * columns + c, columns, least(block_rows, rows - r),
                          least(block_columns, columns - c), adds != 0};
            for (long k = 0; k < depth; k += block_depth, target.adds = true) {
                const long count = least(block_depth, depth - k);
                pack_right({right + c * right_across + k * right_along, right_across, right_along},
                           target.columns, count, packed);
                multiply_block({left + r * left_across + k * left_along, left_across, left_along}, packed,
                               count, target, own);
            }
        }
    }
}
