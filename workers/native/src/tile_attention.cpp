// The kernels of attention.cpp for bfloat16 on AMX. As in flash attention, sums and the softmax are in
// floats, while the keys' shares and their gradient are rounded before they are multiplied.
#ifdef HAS_TILES
#include "attention.h"
#include "tile_packing.h"

namespace {

constexpr long KEYS = 64;

// out[rows][columns] = left @ right, or += with `adds`, rounded up to whole pairs of tiles.
void multiply(const float* left, long rows, const float* right, long columns, long depth, float* out,
              long stride, bool adds = false) {
    const long steps = parts(depth, PAIR);
    for (long r = 0; r < rows; r += PAIR)
        for (long c = 0; c < columns; c += PAIR) {
            float* to = out + r * stride + c;
            TileSums<> sums;
            if (adds) sums.take(to, stride);
            for (long step = 0; step < steps; step++)
                sums.add<false, false>({left + place_of_tile(r / TILE, step, steps), AREA, TILE},
                                       {right + place_of_tile(c / TILE, step, steps), AREA, TILE});
            sums.put(to, stride);
        }
}

INLINE Matrix transposed(const Matrix& of) { return {of.at, of.along, of.across, of.depth, of.count}; }

// [lane][head size], copied to `rows`. Spare lanes are zero.
Matrix gather(const Queries<Bfloat>& queries, const Bfloat* from, Bfloat* rows) {
    const long size = queries.of.size;
    for (long lane = 0; lane < queries.count; lane++)
        memcpy(rows + lane * size, from + queries.place[lane] * size, 2 * size);
    memset(rows + queries.count * size, 0, 2 * (LANES - queries.count) * size);
    return {rows, size, 1, LANES, size};
}

// The keys or the values that a set of queries meets at once.
struct Block {
    const Queries<Bfloat>& queries;
    long start, at, keys;
    float* packed;

    INLINE long steps() const { return parts(keys, PAIR); }
    INLINE Matrix of(const Bfloat* states) const {
        return {states + start, queries.of.size, 1, keys, queries.of.size};
    }

    // out[key][lane] = states[key] . columns[.][lane]
    void meet(const Bfloat* states, const float* columns, float* out) const {
        pack<true>(of(states), packed);
        multiply(packed, keys, columns, LANES, queries.of.size, out, LANES);
    }

    // Unscaled. The keys that pad a step are hidden too.
    void score(const float* columns, float* scores) const {
        meet(queries.of.key, columns, scores);
        queries.hide_unseen(at, keys, scores);
        for (long i = keys * LANES; i < steps() * PAIR * LANES; i += WIDTH)
            store(scores + i, all(-__builtin_inff()));
    }

    // Two neighbouring keys' shares, into a right factor of [key][lane].
    INLINE void put_for_lanes(float* factor, long key, long lane, Vec low, Vec high) const {
        store(factor + place_of_tile(lane / TILE, key / PAIR, steps()) + key % PAIR / 2 * TILE,
              paired(low, high));
    }

    // A key's shares in two vectors of lanes, into a left factor of [key][lane].
    INLINE void put_for_keys(float* factor, long key, long lane, const Vec (&shares)[2]) const {
        float* to = factor + place_of_tile(key / TILE, lane / PAIR, LANES / PAIR) + key % TILE * TILE;
        store_pair((Bfloat*)to, shares[0], shares[1]);
    }

    // out[.][lane] += the sum over keys of shares[key][lane] * states[key]
    void add_to_lanes(const Bfloat* states, const float* shares, float* out) const {
        pack<true>(transposed(of(states)), packed);
        multiply(packed, queries.of.size, shares, LANES, keys, out, LANES, true);
    }

    // out[key] += the sum over lanes of shares[key][lane] * rows[lane]
    void add_to_keys(const float* shares, const float* rows, long padded, float* room, float* out) const {
        const long whole = keys / PAIR * PAIR, size = queries.of.size;
        multiply(shares, whole, rows, size, LANES, out, padded, true);
        // The rest of a step would reach past the last key.
        memcpy(room, out + whole * padded, 4 * (keys - whole) * padded);
        multiply(shares + whole * LANES / 2, keys - whole, rows, size, LANES, room, padded, true);
        memcpy(out + whole * padded, room, 4 * (keys - whole) * padded);
    }
};

}  // namespace

extern "C" void tile_attention_forward(const Attention<Bfloat>* given, long threads) {
    const Attention<Bfloat>& of = *given;
    const long size = of.size, padded = rounded_up(size, PANEL), splits = 2 * threads;
#pragma omp parallel num_threads(threads)
    {
        Scratch<> rows(LANES * size), columns(padded * LANES / 2), mixed(padded * LANES),
            scores(KEYS * LANES), shares(KEYS * LANES / 2), packed(KEYS * padded / 2);
        const UsingTiles tiles;
#pragma omp for schedule(dynamic) nowait
        for (long task = 0; task < of.key_heads * splits; task++) {
            const long key_head = task / splits;
            each_queries(of, key_head, task % splits, splits, [&](const Queries<Bfloat>& queries) {
                const float scale = of.scale;
                float tops[LANES], sums[LANES] = {};
                // Finite, since a lane may see no key of the first block.
                for (float& top : tops) top = -1e30f;
                memset(mixed, 0, 4 * padded * LANES);
                pack<false>(gather(queries, of.query, (Bfloat*)rows.at), columns);
                queries.each_block(KEYS, [&](long index, long at, long keys) {
                    const Block block{queries, (key_head * of.keys + index) * size, at, keys, packed};
                    block.score(columns, scores);
                    for (long lane = 0; lane < LANES; lane += WIDTH) {
                        const float* own = scores + lane;
                        Vec even = load(tops + lane), odd = even, sum{};
                        for (long key = 0; key < keys; key += 2) {
                            even = most(even, load(own + key * LANES) * scale);
                            odd = most(odd, load(own + (key + 1) * LANES) * scale);
                        }
                        const Vec top = most(even, odd), shrink = exponential(load(tops + lane) - top);
                        for (long key = 0; key < block.steps() * PAIR; key += 2) {
                            const Vec low = exponential(load(own + key * LANES) * scale - top),
                                      high = exponential(load(own + (key + 1) * LANES) * scale - top);
                            block.put_for_lanes(shares, key, lane, low, high);
                            sum += low + high;
                        }
                        for (long i = lane; i < size * LANES; i += LANES)
                            store(mixed + i, load(mixed + i) * shrink);
                        store(sums + lane, load(sums + lane) * shrink + sum);
                        store(tops + lane, top);
                    }
                    block.add_to_lanes(of.value, shares, mixed);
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

extern "C" void tile_attention_backward(const Attention<Bfloat>* given, const Bfloat* grad, Bfloat* of_query,
                                        float* of_keys, long splits, long threads) {
    const Attention<Bfloat>& of = *given;
    const long size = of.size, padded = rounded_up(size, PANEL), half = of.key_heads * of.keys * padded;
    const long of_states = padded * LANES / 2, of_block = KEYS * LANES / 2;
#pragma omp parallel num_threads(threads)
    {
        Scratch<> query_rows(of_states), query_columns(of_states), grad_rows(of_states),
            grad_columns(of_states);
        Scratch<> shares(of_block), of_scores(of_block), of_scores_paired(of_block),
            packed(KEYS * padded / 2);
        Scratch<> room(LANES * padded), found(padded * LANES), scores(KEYS * LANES), of_shares(KEYS * LANES);
        const UsingTiles tiles;
#pragma omp for schedule(dynamic) nowait
        for (long task = 0; task < of.key_heads * splits; task++) {
            const long key_head = task / splits;
            float* of_key = of_keys + task % splits * 2 * half + key_head * of.keys * padded;
            each_queries(of, key_head, task % splits, splits, [&](const Queries<Bfloat>& queries) {
                const auto read = [&](const Bfloat* from, float* rows, float* columns) {
                    const Matrix gathered = gather(queries, from, (Bfloat*)room.at);
                    pack<false>(gathered, columns), pack<false>(transposed(gathered), rows);
                };
                read(of.query, query_rows, query_columns), read(grad, grad_rows, grad_columns);
                const float scale = of.scale;
                float log_sums[LANES], means[LANES], ones[LANES];
                for (long lane = 0; lane < LANES; lane++) {
                    const long start = queries.place[lane] * size;
                    Vec along{};
                    each_span(0, size,
                              [&](Span s) INLINED { along += s.of(of.output + start) * s.of(grad + start); });
                    means[lane] = total(along), ones[lane] = 1;
                    // A spare lane gives every key a share of zero.
                    log_sums[lane] = lane < queries.count ? of.log_sums[queries.place[lane]] : 1e30f;
                }
                memset(found, 0, 4 * padded * LANES);
                queries.each_block(KEYS, [&](long index, long at, long keys) {
                    const Block block{queries, (key_head * of.keys + index) * size, at, keys, packed};
                    block.score(query_columns, scores);
                    block.meet(of.value, grad_columns, of_shares);
                    for (long key = 0; key < block.steps() * PAIR; key += 2)
                        for (long lane = 0; lane < LANES; lane += PAIR) {
                            Vec share[2][2], of_score[2][2];
                            UNROLLED for (int k = 0; k < 2; k++) {
                                UNROLLED for (int v = 0; v < 2; v++) {
                                    const long own = lane + v * WIDTH, i = (key + k) * LANES + own;
                                    share[k][v] =
                                        exponential(load(scores + i) * scale - load(log_sums + own));
                                    of_score[k][v] =
                                        share[k][v] * (load(of_shares + i) - load(means + own)) * scale;
                                }
                                block.put_for_keys(shares, key + k, lane, share[k]);
                                block.put_for_keys(of_scores, key + k, lane, of_score[k]);
                            }
                            UNROLLED for (int v = 0; v < 2; v++) block.put_for_lanes(
                                of_scores_paired, key, lane + v * WIDTH, of_score[0][v], of_score[1][v]);
                        }
                    block.add_to_lanes(of.key, of_scores_paired, found);
                    block.add_to_keys(of_scores, query_rows, padded, room, of_key + index * padded);
                    block.add_to_keys(shares, grad_rows, padded, room, of_key + half + index * padded);
                });
                queries.write(found, ones, room, of_query);
            });
        }
    }
}
#endif
