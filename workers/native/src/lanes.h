// Products for few rows, whose time goes into reading the weights. The rows lie side by side in the lanes of
// vectors, as [vectors][features], so a weight is read once, where it lies, and needs no packed copy.
#pragma once

#include "simd.h"

template <class Number> struct Projection {
    const Number *weight, *bias;  // [outputs][inputs], and [outputs] or null.
    long inputs, outputs;
};

// Weights are taken this many outputs at a time, by vectors and by AMX's tiles.
constexpr long OUTPUT_BLOCK = 24, TILED_OUTPUT_BLOCK = 32;
// A share of the outputs starts at a multiple of this, so that each has the same kernel on any threads.
template <class Number> constexpr long OUTPUT_UNIT = TAKES_TILES<Number> ? TILED_OUTPUT_BLOCK : OUTPUT_BLOCK;

void into_lanes(const float* rows, long count, long features, Vec* lanes);
void out_of_lanes(const Vec* lanes, long stride, long features, float* rows, long count, long row);

// The outputs from `first` to `last` go to out[vector * stride + output - first], or are added there.
// For bfloat16 weights, a lane of `in` holds two neighbouring features, so their count must be even.
// `next_weights` are those that the caller will read afterwards.
template <class Number> void project(const Projection<Number>& layer, long first, long last, const Vec* in,
                                     long vectors, Vec* out, long stride, bool adds,
                                     const Number* next_weights);

// `count` vectors of floats as `project` takes them. If they must change, they go to `room`, which may be
// `in`.
template <class Number> INLINE const Vec* as_input(const Vec* in, long count, Vec* room) {
    if (!IS_BFLOAT<Number>) return in;
    for (long i = 0; i < count; i += 2) room[i / 2] = paired(in[i], in[i + 1]);
    return room;
}
