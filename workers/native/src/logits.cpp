// From the output head's results to log-probs and entropy, and back. A row stays in the cache meanwhile.
#include "simd.h"

namespace {

// Floats are summed only over so many logits, or the many small terms would be lost.
constexpr long RUN = 512;

// Keeps a token that is ruled out from making a sum NaN, as 0 times infinity.
INLINE Vec finite(Vec logprobs) { return most(all(-1e30f), logprobs); }

// The distribution of a row's `logits * factor`, where the factor is positive.
struct Distribution {
    float top, log_sum, entropy;

    template <class Number> Distribution(const Number* logits, long size, float factor) {
        Vec tops = all(logits[0]);
        each_span(0, size, [&](Span s) INLINED { tops = most(tops, s.only(s.of(logits), tops)); });
        top = largest(tops);
        double sum = 0, weighted = 0;
        for (long first = 0; first < size; first += RUN) {
            Vec shares{}, products{};
            each_span(first, least(first + RUN, size), [&](Span s) INLINED {
                const Vec below = finite((s.of(logits) - top) * factor),
                          share = s.only(exponential(below), Vec{});
                shares += share, products += share * below;
            });
            sum += total(shares), weighted += total(products);
        }
        log_sum = __builtin_log(sum), entropy = __builtin_log(sum) - weighted / sum;
    }
};

// `scores` is [rows][the target's log-prob, the entropy].
template <class Number> void score_logits(const Number* logits, const long* targets, const float* factor,
                                          float* scores, long rows, long size, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long r = 0; r < rows; r++) {
        const Distribution row(logits + r * size, size, *factor);
        scores[2 * r] = (logits[r * size + targets[r]] - row.top) * *factor - row.log_sum;
        scores[2 * r + 1] = row.entropy;
    }
}

// Overwrites the logits with their gradient. `by_entropy` may be null.
template <class Number> void logits_gradient(Number* logits, const long* targets, const float* given_factor,
                                             const float* by_chosen, const float* by_entropy, long rows,
                                             long size, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long r = 0; r < rows; r++) {
        Number* own = logits + r * size;
        const float factor = *given_factor, chosen = by_chosen[r], spread = by_entropy ? by_entropy[r] : 0;
        const Distribution row(own, size, factor);
        // d logprob / d logit = one-hot - p, and d entropy / d logit = -p * (log p + entropy).
        const auto gradient = [&](Span s) INLINED {
            const Vec logprobs = finite((s.of(own) - row.top) * factor - row.log_sum);
            return exponential(logprobs) * (-spread * (logprobs + row.entropy) - chosen);
        };
        const Span target{targets[r], 1};
        const Vec at_target = gradient(target) + chosen;
        each_span(0, size, [&](Span s) INLINED { s.put(own, gradient(s)); });
        target.put(own, at_target);
    }
}

}  // namespace

FOR_BOTH_TYPES(score_logits)
FOR_BOTH_TYPES(logits_gradient)
