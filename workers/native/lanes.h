// Products for few rows, whose time goes into reading the weights. The rows lie side by side in the lanes of
// vectors, as [vectors][features], so a weight is read once, where it lies, and needs no packed copy.
#pragma once

#include "simd.h"

struct Projection {
    const float *weight, *bias;  // [outputs][inputs], and [outputs] or null.
    long inputs, outputs;
};

// Weights are taken this many outputs at a time.
constexpr long OUTPUT_BLOCK = 24;

void into_lanes(const float* rows, long count, long features, Vec* lanes);
void out_of_lanes(const Vec* lanes, long stride, long features, float* rows, long count, long row);

// The outputs from `first` to `last` go to out[vector * stride + output - first], or are added there.
void project(const Projection& layer, long first, long last, const Vec* in, long vectors, Vec* out,
             long stride, bool adds);
