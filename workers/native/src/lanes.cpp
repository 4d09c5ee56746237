#include "lanes.h"

#include "tiles.h"

namespace {

// A tile's rows, for so many vectors. AVX-512 has twice the registers.
constexpr int tile_rows(long vectors) { return WIDTH == 16 || vectors == 1 ? 8 : 12 / vectors; }

// Fetches the next block of weights at an even pace, so that memory works while the arithmetic does. It takes
// several stretches in turn, since a core reads a fifth faster from many pages than from one.
constexpr long STRETCHES = 8;
struct Fetch {
    const char* next;
    long pace;
};

// How many floats would fill a row of the weight.
template <class Number> INLINE long depth_of(const Projection<Number>& layer) {
    return layer.inputs * sizeof(Number) / 4;
}

template <int ROWS, int VECTORS, class Number> void project_block(const Projection<Number>& layer, long first,
                                                                  long last, const Vec* in, Vec* out,
                                                                  long stride, bool adds, Fetch& fetch) {
    const long depth = depth_of(layer), pace = fetch.pace, stretch = 4 * depth * OUTPUT_BLOCK / STRETCHES;
    const char* next = fetch.next;
    for (; first + ROWS <= last; first += ROWS, out += ROWS) {
        const Operand weights{(const float*)layer.weight + first * depth, depth, 1},
            lanes{(float*)in, depth * WIDTH, WIDTH};
        Tile<ROWS, VECTORS> tile;
        const auto add = [&](long k) INLINED {
            IS_BFLOAT<Number> ? tile.add_pairs(weights, lanes, k) : tile.add_term(weights, lanes, k);
        };
        long k = 0;
        for (; k + 2 * STRETCHES <= depth; next += 2 * pace) {
            const char* ahead = next;
            for (const long end = k + 2 * STRETCHES; k < end; k += 2, ahead += stretch) {
                __builtin_prefetch(ahead, 0, 2);
                add(k);
                add(k + 1);
            }
        }
        for (; k < depth; k++) add(k);
        tile.each([&](int r, int v, Vec& sum) {
            const Vec value = layer.bias ? sum + float(layer.bias[first + r]) : sum;
            out[v * stride + r] = adds ? out[v * stride + r] + value : value;
        });
    }
    fetch.next = next;
    if constexpr (ROWS > 1)
        if (first < last) project_block<1, VECTORS>(layer, first, last, in, out, stride, adds, fetch);
}

// Rows of the weight are a left factor as they lie, and lanes a right one.
template <int VECTORS, class Number> INLINE void project_tiles(const Projection<Number>& layer, long first,
                                                               const Vec* in, Vec* out, long stride,
                                                               bool adds, Fetch& fetch) {
    const long depth = depth_of(layer), stretch = 4 * depth * TILED_OUTPUT_BLOCK / STRETCHES;
    const float* weights = (const float*)layer.weight + first * depth;
    TileSums<VECTORS> sums;
    for (long k = 0; k < depth; k += TILE) {
        for (long line = 0; line < fetch.pace; line++, fetch.next += 64)
            UNROLLED for (long i = 0; i < STRETCHES; i++) __builtin_prefetch(fetch.next + i * stretch, 0, 2);
        sums.template add<true, false>({weights + k, TILE * depth, depth},
                                       {(const float*)(in + k), depth * WIDTH, WIDTH});
    }
    Vec found[TILED_OUTPUT_BLOCK][VECTORS];
    sums.put((float*)found, VECTORS * WIDTH);
    for (long v = 0; v < VECTORS; v++)
        for (long r = 0; r < TILED_OUTPUT_BLOCK; r++) {
            const Vec value = layer.bias ? found[r][v] + float(layer.bias[first + r]) : found[r][v];
            out[v * stride + r] = adds ? out[v * stride + r] + value : value;
        }
}

// Gives the first output that it leaves to the vectors.
template <class Number> long project_by_tiles(const Projection<Number>& layer, long first, long last,
                                              const Vec* in, long vectors, Vec* out, long stride, bool adds,
                                              const Number* next_weights) {
    const long depth = depth_of(layer);
    if (depth % TILE) return first;
    const UsingTiles tiles;
    for (long end; (end = first + TILED_OUTPUT_BLOCK) <= last; first = end, out += TILED_OUTPUT_BLOCK) {
        Fetch fetch{(const char*)(end < last ? layer.weight + end * layer.inputs : next_weights),
                    parts(TILED_OUTPUT_BLOCK / STRETCHES, parts(vectors, 2))};
        for (long v = 0; v < vectors; v += 2)
            v + 1 < vectors
                ? project_tiles<2>(layer, first, in + v * depth, out + v * stride, stride, adds, fetch)
                : project_tiles<1>(layer, first, in + v * depth, out + v * stride, stride, adds, fetch);
    }
    return first;
}

}  // namespace

void into_lanes(const float* rows, long count, long features, Vec* lanes) {
    for (long r = 0; r < count; r += WIDTH, lanes += features) {
        if (r + WIDTH > count) memset(lanes, 0, features * sizeof(Vec));
        transpose(rows + r * features, features, (float*)lanes, WIDTH, least<long>(WIDTH, count - r),
                  features);
    }
}

void out_of_lanes(const Vec* lanes, long stride, long features, float* rows, long count, long row) {
    for (long r = 0; r < count; r += WIDTH, lanes += stride)
        transpose((const float*)lanes, WIDTH, rows + r * row, row, features, least<long>(WIDTH, count - r));
}

template <class Number> void project(const Projection<Number>& layer, long first, long last, const Vec* in,
                                     long vectors, Vec* out, long stride, bool adds,
                                     const Number* next_weights) {
    const long tiles = WIDTH == 16 || vectors == 1 ? OUTPUT_BLOCK / 8 * most(vectors / 2, 1L) : 2 * vectors;
    long start = first;
    if constexpr (TAKES_TILES<Number>)
        start = project_by_tiles(layer, first, last, in, vectors, out, stride, adds, next_weights);
    for (; start < last; start += OUTPUT_BLOCK) {
        const long end = least(start + OUTPUT_BLOCK, last);
        Fetch fetch{(const char*)(end < last ? layer.weight + end * layer.inputs : next_weights),
                    parts(4 * OUTPUT_BLOCK, tiles)};
        // Two vectors at a time, and three or one at the end.
        for (long v = 0, taken; v < vectors; v += taken) {
            taken = vectors - v <= 3 ? vectors - v : 2;
            const auto block = taken == 2   ? project_block<tile_rows(2), 2, Number>
                               : taken == 3 ? project_block<tile_rows(3), 3, Number>
                                            : project_block<tile_rows(1), 1, Number>;
            block(layer, start, end, in + v * depth_of(layer), out + v * stride + start - first, stride, adds,
                  fetch);
        }
    }
}

template void project(const Projection<float>&, long, long, const Vec*, long, Vec*, long, bool, const float*);
template void project(const Projection<Bfloat>&, long, long, const Vec*, long, Vec*, long, bool,
                      const Bfloat*);

// out[rows, outputs] = in[rows, inputs] @ weight.T + bias
template <class Number> static void few_rows_linear(const Number* in, const Number* weight,
                                                    const Number* bias, float* out, long rows, long inputs,
                                                    long outputs, long threads) {
    if (!rows) return;
    const Projection<Number> layer{weight, bias, inputs, outputs};
    const long vectors = parts(rows, WIDTH), span = 8 * OUTPUT_UNIT<Number>;
    Scratch<Vec> lanes(vectors * depth_of(layer));
    into_lanes((const float*)in, rows, depth_of(layer), lanes);
#pragma omp parallel num_threads(threads)
    {
        Scratch<Vec> found(vectors * span);
        const Share share(outputs, OUTPUT_UNIT<Number>);
        for (long first = share.first; first < share.last; first += span) {
            const long last = least(first + span, share.last);
            project(layer, first, last, lanes, vectors, found, span, false, weight + last * inputs);
            out_of_lanes(found, span, last - first, out + first, rows, outputs);
        }
    }
}

FOR_BOTH_TYPES(few_rows_linear)
