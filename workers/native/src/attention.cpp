// Causal attention over a pack whose segments may share a prefix, and its gradient. Queries lie side by side
// in the lanes of vectors and meet a block of keys at a time, so neither a mask nor all the scores ever
// exist.
#include "attention.h"

namespace {

constexpr long KEYS = 48;

template <int ROWS> INLINE void multiply_rows(Operand left, long rows, const float* right, long columns,
                                              long stride, long depth, float* out, bool adds) {
    for (; rows >= ROWS; rows -= ROWS, left.at += ROWS * left.across, out += ROWS * stride)
        for (long c = 0; c < columns; c += PANEL) {
            Tile<ROWS, VECTORS> tile;
            tile.add(left, {right + c, WIDTH, stride}, depth);
            tile.each([&](int r, int v, Vec& sum) {
                float* to = out + r * stride + c + v * WIDTH;
                store(to, adds ? sum + load(to) : sum);
            });
        }
    if constexpr (ROWS > 1)
        multiply_rows<ROWS == 6 ? 4 : 1>(left, rows, right, columns, stride, depth, out, adds);
}

// out[key][lane] = states[key] . columns[.][lane]
void meet(const float* states, long keys, long size, const float* columns, long lanes, float* out) {
    multiply_rows<6>({states, size, 1}, keys, columns, lanes, LANES, size, out, false);
}

// out[.][lane] += the sum over keys of shares[key][lane] * states[key]
void add_to_lanes(const float* states, long keys, long size, const float* shares, long lanes, float* out) {
    multiply_rows<6>({states, 1, size}, size, shares, lanes, LANES, keys, out, true);
}

// out[key] += the sum over lanes of shares[key][lane] * rows[lane]
void add_to_keys(const float* shares, long keys, long lanes, const float* rows, long padded, float* out) {
    multiply_rows<6>({shares, LANES, 1}, keys, rows, padded, padded, lanes, out, true);
}

// As rows[lane][padded] and as columns[size][LANES]. Spare lanes are zero.
void read(const Queries<float>& queries, const float* from, float factor, long padded, float* rows,
          float* columns) {
    const long size = queries.of.size;
    memset(rows, 0, 4 * queries.lanes * padded);
    for (long lane = 0; lane < queries.count; lane++) {
        const float* own = from + queries.place[lane] * size;
#pragma omp simd
        for (long i = 0; i < size; i++) rows[lane * padded + i] = own[i] * factor;
    }
    transpose(rows, padded, columns, LANES, queries.lanes, size);
}

}  // namespace

extern "C" long padded_head_size(long size) { return rounded_up(size, PANEL); }

extern "C" void attention_forward(const Attention<float>* given, long threads) {
    const Attention<float>& of = *given;
    const long size = of.size, splits = 2 * threads;
#pragma omp parallel num_threads(threads)
    {
        Scratch<> rows(LANES * size), columns(size * LANES), mixed(size * LANES), scores(KEYS * LANES);
#pragma omp for schedule(dynamic) nowait
        for (long task = 0; task < of.key_heads * splits; task++) {
            const long key_head = task / splits, start = key_head * of.keys * size;
            each_queries(of, key_head, task % splits, splits, [&](const Queries<float>& queries) {
                float tops[LANES], sums[LANES] = {};
                // Finite, since a lane may see no key of the first block.
                for (float& top : tops) top = -1e30f;
                memset(mixed, 0, 4 * size * LANES);
                read(queries, of.query, of.scale, size, rows, columns);
                queries.each_block(KEYS, [&](long index, long at, long keys) {
                    meet(of.key + start + index * size, keys, size, columns, queries.lanes, scores);
                    queries.hide_unseen(at, keys, scores);
                    for (long lane = 0; lane < queries.lanes; lane += WIDTH) {
                        Vec top = load(tops + lane), sum{};
                        for (long key = 0; key < keys; key++)
                            top = most(top, load(scores + key * LANES + lane));
                        for (long key = 0; key < keys; key++) {
                            const Vec share = exponential(load(scores + key * LANES + lane) - top);
                            store(scores + key * LANES + lane, share);
                            sum += share;
                        }
                        const Vec shrink = exponential(load(tops + lane) - top);
                        for (long i = lane; i < size * LANES; i += LANES)
                            store(mixed + i, load(mixed + i) * shrink);
                        store(sums + lane, load(sums + lane) * shrink + sum);
                        store(tops + lane, top);
                    }
                    add_to_lanes(of.value + start + index * size, keys, size, scores, queries.lanes, mixed);
                });
                for (long lane = 0; lane < queries.count; lane++) {
                    of.log_sums[queries.place[lane]] = tops[lane] + __builtin_logf(sums[lane]);
                    sums[lane] = 1 / sums[lane];
                }
                queries.write(mixed, sums, rows, of.output);
            });
        }
    }
}

// `of_keys` is zeros of [splits][keys, values][key heads][keys][padded head size], to be summed over its
// splits.
extern "C" void attention_backward(const Attention<float>* given, const float* grad, float* of_query,
                                   float* of_keys, long splits, long threads) {
    const Attention<float>& of = *given;
    const long size = of.size, padded = padded_head_size(size), half = of.key_heads * of.keys * padded;
#pragma omp parallel num_threads(threads)
    {
        Scratch<> query_rows(LANES * padded), query_columns(size * LANES), grad_rows(LANES * padded),
            grad_columns(size * LANES), found(size * LANES), shares(KEYS * LANES), of_scores(KEYS * LANES);
#pragma omp for schedule(dynamic) nowait
        for (long task = 0; task < of.key_heads * splits; task++) {
            const long key_head = task / splits, start = key_head * of.keys * size;
            float* of_key = of_keys + task % splits * 2 * half + key_head * of.keys * padded;
            each_queries(of, key_head, task % splits, splits, [&](const Queries<float>& queries) {
                const long lanes = queries.lanes;
                float log_sums[LANES], means[LANES], scales[LANES];
                read(queries, of.query, of.scale, padded, query_rows, query_columns);
                read(queries, grad, 1, padded, grad_rows, grad_columns);
                for (long lane = 0; lane < lanes; lane++) {
                    const float* output = of.output + queries.place[lane] * size;
                    float mean = 0;
#pragma omp simd reduction(+ : mean)
                    for (long i = 0; i < size; i++) mean += output[i] * grad_rows[lane * padded + i];
                    means[lane] = mean, scales[lane] = of.scale,
                    log_sums[lane] = of.log_sums[queries.place[lane]];
                }
                memset(found, 0, 4 * size * LANES);
                queries.each_block(KEYS, [&](long index, long at, long keys) {
                    const float* key = of.key + start + index * size;
                    meet(key, keys, size, query_columns, lanes, shares);
                    meet(of.value + start + index * size, keys, size, grad_columns, lanes, of_scores);
                    queries.hide_unseen(at, keys, shares);
                    for (long row = 0; row < keys * LANES; row += LANES)
                        for (long lane = 0; lane < lanes; lane += WIDTH) {
                            const Vec share = exponential(load(shares + row + lane) - load(log_sums + lane));
                            store(shares + row + lane, share);
                            store(of_scores + row + lane,
                                  share * (load(of_scores + row + lane) - load(means + lane)));
                        }
                    add_to_lanes(key, keys, size, of_scores, lanes, found);
                    add_to_keys(of_scores, keys, queries.count, query_rows, padded, of_key + index * padded);
                    add_to_keys(shares, keys, queries.count, grad_rows, padded,
                                of_key + half + index * padded);
                });
                queries.write(found, scales, query_rows, of_query);
            });
        }
    }
}
