// A block takes a row of logits: one pass for the log of the sum, and a second, out of the L2 cache, that writes the
// gradient in their place.
#pragma once

#include "exp_sum.cuh"

template <typename T>
struct Arguments {
    Rows<T> logits;
    const uint32_t* targets;
    float* losses;
    int vocabulary, with_gradient;
    float scale, z_loss;
};

template <bool FAST, typename T>
__device__ void cross_entropy(const Arguments<T>& a) {
    T* row = a.logits[blockIdx.x];
    uint32_t target = a.targets[blockIdx.x];
    // The whole packs may move fast whatever the vocabulary; thread 0 takes the rest.
    int whole = a.vocabulary / PACK * PACK, rest = threadIdx.x == 0 ? a.vocabulary - whole : 0, step = blockDim.x * PACK;
    float target_logit = target == NO_TARGET ? 0.0f : float(row[target]);

    ExpSum total{LOWEST, 0};
#pragma unroll 2
    for (int column = threadIdx.x * PACK; column < whole; column += step) total.add(load<FAST>(row + column, PACK), PACK);
    if (rest) total.add(load<false>(row + whole, rest), rest);
    total.merge_block();
    float log_sum = logf(total.sum);
    if (threadIdx.x == 0) a.losses[blockIdx.x] = target == NO_TARGET ? 0.0f : total.peak - target_logit + log_sum;
    if (!a.with_gradient) return;

    float factor = target == NO_TARGET ? 0.0f : a.scale * (1.0f + 2.0f * a.z_loss * (total.peak + log_sum)) / total.sum;
    auto gradient = [&](const Pack<T>& x, int column) {
        Floats dx;
        FOR_PACK(i) dx[i] = factor * flushed_exp(x[i] - total.peak);
        if (target / PACK == uint32_t(column) / PACK) FOR_PACK(i) dx[i] -= i == target % PACK ? a.scale : 0.0f;
        return dx;
    };
    // From the end, which the cache is surest to hold.
#pragma unroll 2
    for (int column = whole - (threadIdx.x + 1) * PACK; column >= 0; column -= step) {
        store<FAST>(row + column, PACK, gradient(load<FAST>(row + column, PACK), column));
    }
    if (rest) store<false>(row + whole, rest, gradient(load<false>(row + whole, rest), whole));
}
