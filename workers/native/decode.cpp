// One new token for each running response, through all layers of a model like Llama.
#include "lanes.h"

// These two mirror the structures in workers/rollout/native_step.py.
template <class Number> struct Block {
    const Number *attention_norm, *mlp_norm;
    const Number *query_norm, *key_norm;  // Over one head, or null.
    Projection<Number> query, key, value, output, gate, up, down;
    long window;  // A token sees itself and the `window - 1` before it.
    long rotates;
    float scale;
};

template <class Number> struct Step {
    const Block<Number>* blocks;
    float* hidden;                 // [rows][features], before and after the layers.
    const float *cosines, *sines;  // [rows][head size]
    // Both [layers][keys, values][slots or rows][key heads][length][head size].
    const Number* prompts;
    Number* responses;
    // For each row: its prompt's slot and length, and the new token's place in its response.
    const long *slot, *prompt_length, *offset;
    long layers, rows, head_size, prompt_slots, prompt_room, response_slots, response_room;
    float epsilon;
};

namespace {

template <class Number>
void normalize(const Vec* in, const Number* weight, long features, long vectors, float epsilon, Vec* out) {
    for (long v = 0; v < vectors; v++, in += features, out += features) {
        Vec squares[4] = {};
        for (long i = 0; i < features; i++) squares[i % 4] += in[i] * in[i];
        Vec factor = (squares[0] + squares[1] + squares[2] + squares[3]) / float(features) + epsilon;
        for (int lane = 0; lane < WIDTH; lane++) factor[lane] = 1 / __builtin_sqrtf(factor[lane]);
        for (long i = 0; i < features; i++) out[i] = in[i] * factor * float(weight[i]);
    }
}

// Takes one head of one row out of the lanes, and gives it its norm and its position.
template <class Number> void take_head(const Step<Number>& step, const float* lane, const Number* norm,
                                       long row, bool rotates, float* head) {
    const long size = step.head_size, half = size / 2;
    for (long i = 0; i < size; i++) head[i] = lane[i * WIDTH];
    if (norm) {
        Vec8 squares{};
        for (long i = 0; i < size; i += 8) squares += load<Vec8>(head + i) * load<Vec8>(head + i);
        const float factor = 1 / __builtin_sqrtf(total(squares) / size + step.epsilon);
        for (long i = 0; i < size; i++) head[i] = head[i] * factor * norm[i];
    }
    if (!rotates) return;
    const float *cosines = step.cosines + row * size, *sines = step.sines + row * size;
#pragma omp simd
    for (long i = 0; i < half; i++) {
        const float low = head[i], high = head[i + half];
        head[i] = low * cosines[i] - high * sines[i];
        head[i + half] = high * cosines[i + half] + low * sines[i + half];
    }
}

// Keys and values that lie in one piece.
template <class Number> struct Run {
    const Number *keys, *values;
    long count;
};

// scores[head * stride + key]. It may write up to seven places too many.
template <class Number>
void score(const float* queries, long heads, long size, Run<Number> run, float* scores, long stride) {
    for (long first = 0; first < run.count; first += 8) {
        prefetch(run.keys + (first + 16) * size, 8 * size);
        prefetch(run.values + first * size, 8 * size);
        const Number* keys[8];
        UNROLLED for (int i = 0; i < 8; i++) keys[i] = run.keys + least(first + i, run.count - 1) * size;
        for (long head = 0; head < heads; head++) {
            Vec8 sums[8] = {};
            for (long d = 0; d < size; d += 8) {
                const Vec8 query = load<Vec8>(queries + head * size + d);
                UNROLLED for (int i = 0; i < 8; i++) sums[i] += query * load<Vec8>(keys[i] + d);
            }
            const Vec8 low =
                _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
            const Vec8 high =
                _mm256_hadd_ps(_mm256_hadd_ps(sums[4], sums[5]), _mm256_hadd_ps(sums[6], sums[7]));
            store(scores + head * stride + first,
                  _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31));
        }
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

template <int VECTORS, class Number>
INLINE long mix(const float* shares, const Number* values, long count, long size, long d, float* out) {
    for (; d + 8 * VECTORS <= size; d += 8 * VECTORS) {
        Tile<1, VECTORS, Vec8> tile;
        for (long k = 0; k < count; k++)
            tile.each([&](int, int v, Vec8& sum)
                          INLINED { sum += shares[k] * load<Vec8>(values + k * size + d + 8 * v); });
        tile.each([&](int, int v, Vec8& sum) { store(out + d + 8 * v, load<Vec8>(out + d + 8 * v) + sum); });
    }
    return d;
}

template <class Number>
void add_values(const float* shares, long stride, long heads, long size, Run<Number> run, float* out) {
    // So few at a time that all heads find them in the first-level cache.
    for (long first = 0; first < run.count; first += 32)
        for (long head = 0; head < heads; head++) {
            const float* own = shares + head * stride + first;
            const Number* values = run.values + first * size;
            const long count = least(32L, run.count - first);
            const long done = mix<8>(own, values, count, size, 0, out + head * size);
            mix<1>(own, values, count, size, done, out + head * size);
        }
}

struct Lanes {
    Vec* at;
    long features;
    float* of(long row, long feature) const {
        return (float*)(at + row / WIDTH * features + feature) + row % WIDTH;
    }
};

// For the queries of one row that share a key head.
template <class Number> void attend(const Step<Number>& step, long layer, long row, long key_head,
                                    Lanes queries, Lanes keys, Lanes values, float* work) {
    const Block<Number>& block = step.blocks[layer];
    const long size = step.head_size, key_heads = keys.features / size,
               heads = queries.features / keys.features;
    const long prompt_half = step.prompt_slots * key_heads * step.prompt_room * size;
    const long own_half = step.response_slots * key_heads * step.response_room * size;
    const Number* prompt = step.prompts + 2 * layer * prompt_half +
                           (step.slot[row] * key_heads + key_head) * step.prompt_room * size;
    Number* own =
        step.responses + 2 * layer * own_half + (row * key_heads + key_head) * step.response_room * size;
    const long offset = step.offset[row], prompt_length = step.prompt_length[row];
    const auto keep = [&](Lanes from, const Number* norm, bool rotates, Number* to) {
        take_head(step, from.of(row, key_head * size), norm, row, rotates, work);
        for (long i = 0; i < size; i += 8) store(to + i, load<Vec8>(work + i));
    };
    keep(keys, block.key_norm, block.rotates, own + offset * size);
    keep(values, nullptr, false, own + own_half + offset * size);

    const long seen = least(block.window, prompt_length + offset + 1), stride = seen + 8;
    const long of_own = least(seen, offset + 1), of_prompt = seen - of_own;
    prompt += (prompt_length - of_prompt) * size;
    own += (offset + 1 - of_own) * size;
    const Run<Number> before{prompt, prompt + prompt_half, of_prompt}, after{own, own + own_half, of_own};

    float *query = work, *mixed = query + heads * size, *sums = mixed + heads * size, *scores = sums + heads;
    for (long head = 0; head < heads; head++) {
        const float* lane = queries.of(row, (key_head * heads + head) * size);
        take_head(step, lane, block.query_norm, row, block.rotates, query + head * size);
    }
    score(query, heads, size, before, scores, stride);
    score(query, heads, size, after, scores + of_prompt, stride);
    for (long head = 0; head < heads; head++) sums[head] = soften(scores + head * stride, seen, block.scale);
    memset(mixed, 0, 4 * heads * size);
    add_values(scores, stride, heads, size, before, mixed);
    add_values(scores + of_prompt, stride, heads, size, after, mixed);
    // The result takes the queries' place.
    for (long head = 0; head < heads; head++) {
        float *lane = queries.of(row, (key_head * heads + head) * size), factor = 1 / sums[head];
        for (long i = 0; i < size; i++) lane[i * WIDTH] = mixed[head * size + i] * factor;
    }
}

template <class Number> Share project_share(const Projection<Number>& layer, const Projection<Number>& next,
                                            const Vec* in, long vectors, Vec* out, bool adds = false) {
    const Share share(layer.outputs, OUTPUT_BLOCK), of_next(next.outputs, OUTPUT_BLOCK);
    project(layer, share.first, share.last, in, vectors, out + share.first, layer.outputs, adds,
            next.weight + of_next.first * next.inputs);
    return share;
}

template <class Number> void decode_step(const Step<Number>* given, long threads) {
    const Step<Number>& step = *given;
    const Block<Number>& shape = step.blocks[0];
    const long features = shape.query.inputs, wide = shape.query.outputs, narrow = shape.key.outputs;
    const long inner = shape.gate.outputs, vectors = parts(step.rows, WIDTH), size = step.head_size;
    Scratch<Vec> hidden(vectors * features), queries(vectors * wide), keys(vectors * narrow),
        values(vectors * narrow), gate(vectors * inner), up(vectors * inner);
    into_lanes(step.hidden, step.rows, features, hidden);
#pragma omp parallel num_threads(threads)
    {
        // Each thread computes the norms for itself, which is quicker than waiting for another.
        Scratch<Vec> normed(vectors * features), paired(IS_BFLOAT<Number> * vectors * most(wide, inner) / 2);
        Scratch<> work(wide / narrow * (2 * size + 1 + step.prompt_room + step.response_room + 8));
        const Share units(narrow / size * step.rows);
        for (long layer = 0; layer < step.layers; layer++) {
            const Block<Number>&block = step.blocks[layer],
                  &following = step.blocks[least(layer + 1, step.layers - 1)];
            normalize(hidden, block.attention_norm, features, vectors, step.epsilon, normed);
            as_input<Number>(normed, vectors * features, normed);
            project_share(block.query, block.key, normed, vectors, queries);
            project_share(block.key, block.value, normed, vectors, keys);
            project_share(block.value, block.output, normed, vectors, values);
#pragma omp barrier
            for (long unit = units.first; unit < units.last; unit++)
                attend(step, layer, unit % step.rows, unit / step.rows, {queries, wide}, {keys, narrow},
                       {values, narrow}, work);
#pragma omp barrier
            project_share(block.output, block.gate, as_input<Number>(queries, vectors * wide, paired),
                          vectors, hidden, true);
#pragma omp barrier
            normalize(hidden, block.mlp_norm, features, vectors, step.epsilon, normed);
            as_input<Number>(normed, vectors * features, normed);
            project_share(block.gate, block.up, normed, vectors, gate);
            const Share share = project_share(block.up, block.down, normed, vectors, up);
            for (long v = 0; v < vectors; v++)
                for (long i = v * inner + share.first; i < v * inner + share.last; i++)
                    gate[i] = gate[i] * sigmoid(gate[i]) * up[i];
#pragma omp barrier
            project_share(block.down, following.query, as_input<Number>(gate, vectors * inner, paired),
                          vectors, hidden, true);
#pragma omp barrier
        }
    }
    out_of_lanes(hidden, features, features, step.hidden, step.rows, features);
}

}  // namespace

FOR_BOTH_TYPES(decode_step)
