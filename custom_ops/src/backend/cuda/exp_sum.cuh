// What the kernels share in which a block takes the softmax of a row of logits.
#pragma once

#include "packs.cuh"

constexpr uint32_t NO_TARGET = 0xffffffffu;
constexpr int MAX_THREADS = 1024;
constexpr float LOWEST = -3e38f;

// `__expf` takes three more instructions, for results of under 1e-38.
__device__ __forceinline__ float flushed_exp(float x) { return fast_exp2(x * 1.4426950409f); }

// sum(exp(x)), held as exp(peak) * sum.
struct ExpSum {
    float peak, sum;

    __device__ void raise(float other_peak) {
        float higher = fmaxf(peak, other_peak);
        sum *= flushed_exp(peak - higher), peak = higher;
    }

    template <typename T>
    __device__ void add(const Pack<T>& x, int count) {
        float highest = LOWEST;
        FOR_PACK(i) if (i < count) highest = fmaxf(highest, x[i]);
        raise(highest);
        FOR_PACK(i) if (i < count) sum += flushed_exp(x[i] - peak);
    }

    __device__ void merge_warp() {
        float highest = peak;
#pragma unroll
        for (int step = WARP / 2; step > 0; step /= 2) highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, step));
        raise(highest);
        sum = lane_sum(sum);
    }

    // Gives every thread the block's sum.
    __device__ void merge_block() {
        __shared__ ExpSum of_warp[MAX_THREADS / WARP];
        merge_warp();
        if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = *this;
        __syncthreads();
        *this = threadIdx.x % WARP < blockDim.x / WARP ? of_warp[threadIdx.x % WARP] : ExpSum{LOWEST, 0};
        merge_warp();
    }
};
