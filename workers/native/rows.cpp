// What lies between the products of a pass, each in one trip through memory.
#include "simd.h"

namespace {

// The first `count` floats of a vector. The other lanes are read as `spare`, and never written.
struct Span {
    long at, count;
    INLINE Vec of(const float* row, float spare = 0) const {
        if (count == WIDTH) return load(row + at);
        Vec value = all(spare);
        memcpy(&value, row + at, 4 * count);
        return value;
    }
    INLINE void put(float* row, Vec value) const {
        count == WIDTH ? store(row + at, value) : (void)memcpy(row + at, &value, 4 * count);
    }
};

template <class Function> INLINE void each_span(long first, long last, Function function) {
    for (; first + WIDTH <= last; first += WIDTH) function(Span{first, WIDTH});
    if (first < last) function(Span{first, last - first});
}

}  // namespace

// Also gives each row's factor.
extern "C" void norm_forward(const float* in, const float* weight, const float* epsilon, float* out,
                             float* factors, long rows, long size, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long r = 0; r < rows; r++) {
        const float* row = in + r * size;
        Vec squares{};
        each_span(0, size, [&](Span s) INLINED { squares += s.of(row) * s.of(row); });
        const float factor = factors[r] = 1 / __builtin_sqrtf(total(squares) / size + *epsilon);
        each_span(0, size, [&](Span s) INLINED { s.put(out + r * size, s.of(row) * factor * s.of(weight)); });
    }
}

// `of_weight` is zeros of [threads][size], to be summed.
extern "C" void norm_backward(const float* grad, const float* in, const float* weight, const float* factors,
                              float* of_in, float* of_weight, long rows, long size, long threads) {
#pragma omp parallel num_threads(threads)
    {
        const Share share(rows);
        float* sums = of_weight + omp_get_thread_num() * size;
        for (long r = share.first; r < share.last; r++) {
            const float *row = in + r * size, *own = grad + r * size, factor = factors[r];
            Vec along{};
            each_span(0, size, [&](Span s) INLINED {
                const Vec term = s.of(row) * factor * s.of(own);
                s.put(sums, s.of(sums) + term);
                along += term * s.of(weight);
            });
            const float mean = total(along) / size * factor;
            each_span(0, size, [&](Span s) INLINED {
                s.put(of_in + r * size, (s.of(own) * s.of(weight) - s.of(row) * mean) * factor);
            });
        }
    }
}

extern "C" void gate_forward(const float* gate, const float* up, float* out, long count, long threads) {
#pragma omp parallel num_threads(threads)
    {
        const Share share(count, LINE);
        each_span(share.first, share.last,
                  [&](Span s) INLINED { s.put(out, s.of(gate) * sigmoid(s.of(gate)) * s.of(up)); });
    }
}

// `out`, unless it is null, gets the forward result again.
extern "C" void gate_backward(const float* grad, const float* gate, const float* up, float* of_gate,
                              float* of_up, float* out, long count, long threads) {
#pragma omp parallel num_threads(threads)
    {
        const Share share(count, LINE);
        each_span(share.first, share.last, [&](Span s) INLINED {
            const Vec own = s.of(grad), x = s.of(gate), other = s.of(up), open = sigmoid(x);
            s.put(of_gate, own * other * open * (1 + x * (1 - open)));
            s.put(of_up, own * (x * open));
            if (out) s.put(out, x * open * other);
        });
    }
}
