// A product of large bfloat16 matrices on AMX. As in product.cpp, each thread copies a block of the right one
// into its own second-level cache, and takes the left one past it. Both copies are padded to whole tiles.
#ifdef HAS_TILES
#include "tile_packing.h"

namespace {

constexpr long DEPTH = 768, COLUMNS = 576;
// A transposed left operand is copied this many rows at a time, so that each page gives several cache lines.
constexpr long STRIP = 128;

// Asks for a matrix a few cache lines at a time, so that memory works while the arithmetic does.
struct Fetch {
    const char* run;
    long runs, run_bytes, stride, done = 0, pace;

    Fetch(const Matrix& of, long calls) : run((const char*)of.at) {
        const bool by_rows = of.along == 1;
        runs = of.count > 0 && of.depth > 0 ? by_rows ? of.count : of.depth : 0;
        run_bytes = 2 * (by_rows ? of.depth : of.count), stride = 2 * (by_rows ? of.across : of.along);
        pace = parts(runs * parts(run_bytes, 64), calls);
    }

    INLINE void some() {
        for (long line = 0; line < pace && runs; line++) {
            __builtin_prefetch(run + done, 0, 2);
            if ((done += 64) >= run_bytes) done = 0, run += stride, runs--;
        }
    }
};

template <class Number> struct Rows {
    Number* at;
    long stride;
    INLINE Number* of(long r, long c) const { return at + r * stride + c; }
};

// Sums on their way to `out`, with `earlier` added unless that is null. They go a row at a time beside the
// next sums' steps, which leave the vector units idle.
template <class Out> struct Leaving {
    alignas(64) float sums[PAIR][PAIR];
    Rows<Out> out;
    Rows<float> earlier;
    long r = 0, c = 0, rows = 0, columns = 0, gone = 0;

    INLINE void send(long count) {
        for (const long end = least(rows, gone + count); gone < end; gone++) {
            const float *own = sums[gone], *before = earlier.of(r + gone, c);
            Out* to = out.of(r + gone, c);
            prefetch(to + 2 * PAIR, PAIR);
            if (columns < PAIR)
                each_span(0, columns, [&](Span s) INLINED {
                    s.put(to, earlier.at ? load(own + s.at) + s.of(before) : load(own + s.at));
                });
            else if (earlier.at)
                store_pair(to, load(own) + load(before), load(own + TILE) + load(before + TILE));
            else
                store_pair(to, load(own), load(own + TILE));
        }
    }
};

// `upcoming` is the block of the right operand that this thread takes next.
template <class Out> void multiply_block(const Matrix& left, const float* right, long columns, Rows<Out> out,
                                         Rows<float> earlier, float* own, const Matrix& upcoming) {
    const long steps = parts(left.depth, PAIR), strip = left.along == 1 ? PAIR : STRIP;
    const long calls = steps * parts(columns, PAIR), pace = parts(PAIR, steps);
    Leaving<Out> leaving;
    leaving.out = out, leaving.earlier = earlier;
    Fetch of_right(upcoming, calls * parts(left.count, PAIR));
    for (long first = 0; first < left.count; first += strip) {
        pack<true>(left.part(first, strip, 0, left.depth), own);
        Fetch of_left(left.part(first + strip, strip, 0, left.depth), calls * strip / PAIR);
        for (long r = first; r < least(first + strip, left.count); r += PAIR)
            for (long c = 0; c < columns; c += PAIR) {
                const float *rows = own + (r - first) * steps * TILE, *panel = right + c * steps * TILE;
                TileSums<> sums;
                for (long step = 0; step < steps; step++, rows += 2 * AREA, panel += 2 * AREA) {
                    sums.add<false, true>({rows, AREA, TILE}, {panel, AREA, TILE});
                    leaving.send(pace), of_left.some(), of_right.some();
                }
                sums.put(leaving.sums[0], PAIR);
                leaving.r = r, leaving.rows = least(PAIR, left.count - r), leaving.gone = 0;
                leaving.c = c, leaving.columns = least(PAIR, columns - c);
            }
    }
    leaving.send(PAIR);
}

}  // namespace

// With the arguments of `product` in product.cpp.
static void tile_product(const Bfloat* left_at, long left_across, long left_along, const Bfloat* right_at,
                         long right_across, long right_along, Bfloat* out, float* sums, long rows,
                         long columns, long depth, long threads) {
    const Matrix left{left_at, left_across, left_along, rows, depth},
        right{right_at, right_across, right_along, columns, depth};
    const long block_depth = rounded_up(parts(depth, parts(depth, DEPTH)), PAIR);
    const bool needs_room = out && block_depth < depth;
#pragma omp parallel num_threads(threads)
    {
        // Each thread copies all of one operand, so the longer one is split.
        const Share share(most(rows, columns), PAIR);
        const bool by_rows = rows > columns;
        const long r = by_rows ? share.first : 0, height = by_rows ? share.last - r : rows;
        const long first = by_rows ? 0 : share.first, last = by_rows ? columns : share.last;
        if (share.first < share.last) {
            const long width = rounded_up(parts(last - first, parts(last - first, COLUMNS)), PAIR);
            Scratch<> packed(block_depth * width / 2), own(STRIP * block_depth / 2),
                room(needs_room * height * width);
            const UsingTiles tiles;
            const auto block_at = [&](long c, long k) {
                return right.part(c, least(width, last - c), k, block_depth);
            };
            for (long c = first; c < last; c += width)
                for (long k = 0; k < depth; k += block_depth) {
                    const bool ends = k + block_depth >= depth;
                    const Matrix block = block_at(c, k),
                                 next = ends ? block_at(c + width, 0) : block_at(c, k + block_depth);
                    const Matrix strips = left.part(r, height, k, block_depth);
                    pack<false>(block, packed);
                    const Rows<float> partial =
                        out ? Rows<float>{room, width} : Rows<float>{sums + r * columns + c, columns};
                    const Rows<float> earlier = k || sums ? partial : Rows<float>{};
                    if (out && ends)
                        multiply_block<Bfloat>(strips, packed, block.count, {out + r * columns + c, columns},
                                               earlier, own, next);
                    else
                        multiply_block<float>(strips, packed, block.count, partial, earlier, own, next);
                }
        }
    }
}

extern "C" {
void* product_bfloat16 = (void*)tile_product;
}
#endif
