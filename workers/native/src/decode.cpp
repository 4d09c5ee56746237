// One new token for each running response, through all layers of a model like Llama.
#include "lanes.h"
#include "row_attention.h"

// These two mirror the structures in workers/rollout/torch_engine/native_step.py.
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
    attend_runs(Heads{query, mixed, sums, scores, size, stride, block.scale}, heads, before, after);
    // The result takes the queries' place.
    for (long head = 0; head < heads; head++) {
        float *lane = queries.of(row, (key_head * heads + head) * size), factor = 1 / sums[head];
        for (long i = 0; i < size; i++) lane[i * WIDTH] = mixed[head * size + i] * factor;
    }
}

template <class Number> Share project_share(const Projection<Number>& layer, const Projection<Number>& next,
                                            const Vec* in, long vectors, Vec* out, bool adds = false) {
    const Share share(layer.outputs, OUTPUT_UNIT<Number>), of_next(next.outputs, OUTPUT_UNIT<Number>);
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
