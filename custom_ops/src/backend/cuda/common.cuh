// What every kernel file needs: the argument types of arguments.rs, sums across a warp, and fast special functions.
#pragma once

#include <cuda_bf16.h>
#include <stdint.h>

using bf16 = __nv_bfloat16;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

// A matrix with contiguous rows. Offsets are 64-bit: a batch may pass 2^31 elements.
template <typename T>
struct Rows {
    T* data;
    int64_t stride;

    __device__ T* operator[](int64_t row) const { return data + row * stride; }
    __device__ explicit operator bool() const { return data != nullptr; }
};

// The sum over each aligned group of `lanes` lanes (a power of two), in every lane. The whole warp must call it.
__device__ __forceinline__ float lane_sum(float x, int lanes = WARP) {
#pragma unroll
    for (int step = WARP / 2; step > 0; step /= 2) {
        if (step < lanes) x += __shfl_xor_sync(ALL_LANES, x, step);
    }
    return x;
}

// 2^x in one instruction, within 2 ulp. Gives 0 for -inf, and flushes results under 2^-126 to 0.
__device__ __forceinline__ float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// 1 / x in one instruction, within 1 ulp.
__device__ __forceinline__ float fast_reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
