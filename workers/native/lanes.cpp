#include "lanes.h"

namespace {

// Fetches the next block of weights at an even pace, so that memory works while the arithmetic does.
struct Fetch {
    const char* next;
    long pace;
};

template <int ROWS, int VECTORS>
void project_block(const Projection& layer, long first, long last, const Vec* in, Vec* out, long stride,
                   bool adds, Fetch& fetch) {
    const long depth = layer.inputs, pace = fetch.pace;
    const char* next = fetch.next;
    for (; first + ROWS <= last; first += ROWS, out += ROWS) {
        const Operand weights{layer.weight + first * depth, depth, 1},
            lanes{(float*)in, depth * WIDTH, WIDTH};
        Tile<ROWS, VECTORS> tile;
        long k = 0;
        for (; k + 2 <= depth; k += 2, next += 2 * pace) {
            __builtin_prefetch(next, 0, 2);
            tile.add_term(weights, lanes, k);
            tile.add_term(weights, lanes, k + 1);
        }
        if (k < depth) tile.add_term(weights, lanes, k);
        tile.each([&](int r, int v, Vec& sum) {
            const Vec value = layer.bias ? sum + layer.bias[first + r] : sum;
            out[v * stride + r] = adds ? out[v * stride + r] + value : value;
        });
    }
    fetch.next = next;
    if constexpr (ROWS > 1)
        if (first < last) project_block<1, VECTORS>(layer, first, last, in, out, stride, adds, fetch);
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

void project(const Projection& layer, long first, long last, const Vec* in, long vectors, Vec* out,
             long stride, bool adds) {
    const long tiles = vectors == 1 ? 3 : 2 * vectors;
    for (long start = first; start < last; start += OUTPUT_BLOCK) {
        const long end = least(start + OUTPUT_BLOCK, last);
        Fetch fetch{(const char*)(layer.weight + end * layer.inputs), parts(4 * OUTPUT_BLOCK, tiles)};
        // Two vectors at a time, and three or one at the end.
        for (long v = 0, taken; v < vectors; v += taken) {
            taken = vectors - v <= 3 ? vectors - v : 2;
            const auto block = taken == 2   ? project_block<6, 2>
                               : taken == 3 ? project_block<4, 3>
                                            : project_block<8, 1>;
            block(layer, start, end, in + v * layer.inputs, out + v * stride + start - first, stride, adds,
                  fetch);
        }
    }
}

// out[rows, outputs] = in[rows, inputs] @ weight.T + bias
extern "C" void few_rows_linear(const float* in, const float* weight, const float* bias, float* out,
                                long rows, long inputs, long outputs, long threads) {
    if (!rows) return;
    const Projection layer{weight, bias, inputs, outputs};
    const long vectors = parts(rows, WIDTH), span = 8 * OUTPUT_BLOCK;
    Scratch<Vec> lanes(vectors * inputs);
    into_lanes(in, rows, inputs, lanes);
#pragma omp parallel num_threads(threads)
    {
        Scratch<Vec> found(vectors * span);
        const Share share(outputs, OUTPUT_BLOCK);
        for (long first = share.first; first < share.last; first += span) {
            const long last = least(first + span, share.last);
            project(layer, first, last, lanes, vectors, found, span, false);
            out_of_lanes(found, span, last - first, out + first, rows, outputs);
        }
    }
}
