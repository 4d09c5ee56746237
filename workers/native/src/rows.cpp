// What lies between the products of a pass, each in one trip through memory.
#include "simd.h"

namespace {

// Also gives each row's factor.
template <class Number> void norm_forward(const Number* in, const Number* weight, const float* epsilon,
                                          Number* out, float* factors, long rows, long size, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long r = 0; r < rows; r++) {
        const Number* row = in + r * size;
        Vec squares{};
        each_span(0, size, [&](Span s) INLINED { squares += s.of(row) * s.of(row); });
        const float factor = factors[r] = 1 / __builtin_sqrtf(total(squares) / size + *epsilon);
        each_span(0, size, [&](Span s) INLINED { s.put(out + r * size, s.of(row) * factor * s.of(weight)); });
    }
}

// `of_weight` is zeros of [threads][size], to be summed.
template <class Number> void norm_backward(const Number* grad, const Number* in, const Number* weight,
                                           const float* factors, Number* of_in, float* of_weight, long rows,
                                           long size, long threads) {
#pragma omp parallel num_threads(threads)
    {
        const Share share(rows);
        float* sums = of_weight + omp_get_thread_num() * size;
        for (long r = share.first; r < share.last; r++) {
            const Number *row = in + r * size, *own = grad + r * size;
            const float factor = factors[r];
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

template <class Number>
void gate_forward(const Number* gate, const Number* up, Number* out, long count, long threads) {
#pragma omp parallel num_threads(threads)
    {
        const Share share(count, LINE);
        each_span(share.first, share.last,
                  [&](Span s) INLINED { s.put(out, s.of(gate) * sigmoid(s.of(gate)) * s.of(up)); });
    }
}

// `out`, unless it is null, gets the forward result again.
template <class Number> void gate_backward(const Number* grad, const Number* gate, const Number* up,
                                           Number* of_gate, Number* of_up, Number* out, long count,
                                           long threads) {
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

// The states are [tokens][heads][size], and the angles [tokens][size]. `backward` gives the gradient.
template <class Number> void rotate(const Number* in, const Number* cosines, const Number* sines, Number* out,
                                    long tokens, long heads, long size, long backward, long threads) {
    const long half = size / 2;
#pragma omp parallel for num_threads(threads)
    for (long token = 0; token < tokens; token++)
        each_span(0, half, [&](Span s) INLINED {
            const Number *cosine = cosines + token * size, *sine = sines + token * size;
            const Vec keep_low = s.of(cosine), keep_high = s.of(cosine + half);
            const Vec to_low = backward ? s.of(sine + half) : -s.of(sine),
                      to_high = backward ? -s.of(sine) : s.of(sine + half);
            for (long at = token * heads * size; at < (token + 1) * heads * size; at += size) {
                const Vec low = s.of(in + at), high = s.of(in + at + half);
                s.put(out + at, low * keep_low + high * to_low);
                s.put(out + at + half, high * keep_high + low * to_high);
            }
        });
}

template <class Number> void add_to_floats(float* sums, const Number* terms, long count, long threads) {
#pragma omp parallel num_threads(threads)
    {
        const Share share(count, LINE);
        each_span(share.first, share.last, [&](Span s) INLINED { s.put(sums, s.of(sums) + s.of(terms)); });
    }
}

}  // namespace

FOR_BOTH_TYPES(norm_forward)
FOR_BOTH_TYPES(norm_backward)
FOR_BOTH_TYPES(gate_forward)
FOR_BOTH_TYPES(gate_backward)
FOR_BOTH_TYPES(rotate)
FOR_BOTH_TYPES(add_to_floats)
