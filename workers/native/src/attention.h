// What the attention kernels share: a pack's description, and which keys a set of queries sees.
#pragma once

#include "simd.h"

// These two mirror the structures in attention.py.
struct Segment {
    long first_query, first_key, length, prefix_key, prefix_length;
};

template <class Number> struct Attention {
    const Segment* segments;
    const Number* query;        // [queries][heads][size]
    const Number *key, *value;  // [key heads][keys][size]
    Number* output;             // As the queries.
    float* log_sums;            // [queries][heads]
    long segment_count, heads, key_heads, keys, size, window;
    float scale;
};

namespace {

// AVX-512 has twice the registers.
constexpr long VECTORS = WIDTH == 16 ? 4 : 2, PANEL = VECTORS * WIDTH, LANES = WIDTH == 16 ? 64 : 48;

// Up to LANES of a segment's queries that share a key head, by token and then by head.
template <class Number> struct Queries {
    const Attention<Number>& of;
    const Segment& segment;
    long count, lanes;
    long place[LANES];  // In [queries][heads].
    int position[LANES];

    Queries(const Attention<Number>& of, const Segment& segment, long key_head, long first)
        : of(of), segment(segment) {
        const long group = of.heads / of.key_heads;
        count = least(LANES, segment.length * group - first);
        lanes = rounded_up(count, PANEL);
        for (long lane = 0; lane < LANES; lane++) {
            const long own = first + least(lane, count - 1), token = own / group;
            place[lane] = (segment.first_query + token) * of.heads + key_head * group + own % group;
            position[lane] = segment.prefix_length + token;
        }
    }

    void write(const float* columns, const float* factors, float* rows, Number* to) const {
        transpose(columns, LANES, rows, of.size, of.size, lanes);
        for (long lane = 0; lane < count; lane++)
            each_span(0, of.size, [&](Span s) INLINED {
                s.put(to + place[lane] * of.size, s.of(rows + lane * of.size) * factors[lane]);
            });
    }

    // Calls back with each block of keys that any of them sees: its index, position and length.
    template <class Function> INLINE void each_block(long longest, Function function) const {
        const long prefix = segment.prefix_length, end = position[count - 1] + 1;
        for (long at = most(0L, position[0] + 1 - of.window), keys; at < end; at += keys) {
            keys = least(longest, (at < prefix ? prefix : end) - at);
            function(at < prefix ? segment.prefix_key + at : segment.first_key + at - prefix, at, keys);
        }
    }

    void hide_unseen(long at, long keys, float* scores) const {
        if (at + keys - 1 <= position[0] && at > position[count - 1] - of.window) return;
        using Ints = decltype(Vec{} < Vec{});
        for (long lane = 0; lane < lanes; lane += WIDTH) {
            Ints distance = load<Ints>((const float*)position + lane) - int(at);
            for (long key = 0; key < keys; key++, distance -= 1) {
                float* own = scores + key * LANES + lane;
                store(own,
                      (distance >= 0) & (distance < int(of.window)) ? load(own) : all(-__builtin_inff()));
            }
        }
    }
};

// Calls back with every `splits`-th set of queries, from number `split` on.
template <class Number, class Function> INLINE void each_queries(const Attention<Number>& of, long key_head,
                                                                 long split, long splits, Function function) {
    long number = 0;
    for (const Segment* segment = of.segments; segment < of.segments + of.segment_count; segment++)
        for (long first = 0; first < segment->length * of.heads / of.key_heads; first += LANES)
            if (number++ % splits == split) function(Queries<Number>(of, *segment, key_head, first));
}

}  // namespace
