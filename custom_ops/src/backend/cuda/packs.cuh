// What the memory-bound kernels share. A thread works on *packs*: eight neighbouring elements of a row.
//
// Each kernel has three instances. With FAST, every pack is whole and 16-byte aligned, and moves in one access;
// without, it moves element by element, and may be cut short. packs.rs picks the instance.
//
// They walk a matrix from its last row up: the product before them has left its last rows in the L2 cache, and the one
// after them starts with the first.
#pragma once

#include "common.cuh"
#include "early.cuh"

#define FORMULA __device__ __forceinline__
#include "../formulas.h"

constexpr int PACK = 8;
constexpr int BLOCK = 256;

#define PACKED_INSTANCE(name, Arguments, bounds, FAST, ...)            \
    extern "C" __global__ void __launch_bounds__ bounds name(Arguments a) { \
        await_earlier_kernels();                                            \
        __VA_ARGS__<FAST>(a);                                               \
    }                                                                       \
    STARTS_EARLY(name)

#define PACKED_KERNEL(name, Arguments, bounds, ...)                               \
    PACKED_INSTANCE(name##_bf16_fast, Arguments<bf16>, bounds, true, __VA_ARGS__) \
    PACKED_INSTANCE(name##_bf16, Arguments<bf16>, bounds, false, __VA_ARGS__)     \
    PACKED_INSTANCE(name##_f32, Arguments<float>, bounds, false, __VA_ARGS__)

#define FOR_PACK(i) _Pragma("unroll") for (int i = 0; i < PACK; ++i)
// For a kernel in which a thread holds PACKS packs.
#define FOR_OWN_PACKS(p) _Pragma("unroll") for (int p = 0; p < PACKS; ++p)

struct Floats {
    float at[PACK];

    __device__ float& operator[](int i) { return at[i]; }
    __device__ float operator[](int i) const { return at[i]; }
};

// A pack as it lies in memory. Loading and converting are apart, so that many loads can be in flight in few registers.
template <typename T>
struct Pack;

template <>
struct Pack<float> {
    Floats values;

    __device__ float operator[](int i) const { return values[i]; }
};

template <>
struct Pack<bf16> {
    uint32_t pairs[PACK / 2];

    __device__ float operator[](int i) const {
        return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
    }
};

// The first `count` elements, and zeros after them. `count` may be negative, or over PACK.
template <bool FAST>
__device__ __forceinline__ Pack<float> load(const float* source, int count) {
    Pack<float> pack{};
    if constexpr (FAST) {
        if (count > 0) {
            float4 low = reinterpret_cast<const float4*>(source)[0], high = reinterpret_cast<const float4*>(source)[1];
            pack = {{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}};
        }
    } else {
        FOR_PACK(i) if (i < count) pack.values[i] = source[i];
    }
    return pack;
}

template <bool FAST>
__device__ __forceinline__ Pack<bf16> load(const bf16* source, int count) {
    Pack<bf16> pack{};
    if constexpr (FAST) {
        if (count > 0) {
            uint4 bits = *reinterpret_cast<const uint4*>(source);
            pack = {{bits.x, bits.y, bits.z, bits.w}};
        }
    } else {
        FOR_PACK(i) if (i < count) pack.pairs[i / 2] |= uint32_t(__bfloat16_as_ushort(source[i])) << (i % 2 * 16);
    }
    return pack;
}

// From a matrix that may be null, and is then all zeros.
template <bool FAST, typename T>
__device__ __forceinline__ Pack<T> load(Rows<T> matrix, int64_t row, int column, int count) {
    return load<FAST>(matrix[row] + column, matrix ? count : 0);
}

// Writes the first `count` values.
template <bool FAST, typename T>
__device__ __forceinline__ void store(T* target, int count, const Floats& values) {
    if constexpr (FAST) {
        static_assert(sizeof(T) == 2);
        uint32_t pairs[PACK / 2];
#pragma unroll
        for (int i = 0; i < PACK / 2; ++i) {
            __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
            memcpy(&pairs[i], &pair, sizeof(pair));
        }
        if (count > 0) *reinterpret_cast<uint4*>(target) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    } else {
        FOR_PACK(i) if (i < count) target[i] = T(values[i]);
    }
}

// Four instructions: the intrinsics add as many again, to handle denormals that cannot matter beside the 1.
__device__ __forceinline__ float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(x * -1.4426950409f)); }

// `lane_sum` for a number of lanes that only the launch knows. It has no branch, so that other work can fill its waits.
__device__ __forceinline__ float group_sum(float x, int lanes) {
#pragma unroll
    for (int step = WARP / 2; step > 0; step /= 2) {
        float other = __shfl_xor_sync(ALL_LANES, x, step);
        if (step < lanes) x += other;
    }
    return x;
}

// A thread of an elementwise kernel: one pack of a [rows, columns] matrix. Past the last row, `count` is zero.
struct Element {
    unsigned row;
    int column, count;

    __device__ Element(unsigned rows, int columns) {
        unsigned packs = (columns + PACK - 1) / PACK, index = (gridDim.x - 1 - blockIdx.x) * BLOCK + threadIdx.x;
        row = index / packs;
        column = index % packs * PACK;
        count = row < rows ? columns - column : 0;
    }
};

// A matrix cut into *groups* (heads, or whole rows) that are each reduced to a number. `lanes` threads share a group.
struct Groups {
    unsigned total, per_row;
    int length, lanes;

    // The column, within its group, of this thread's pack `p`.
    __device__ int column(int p = 0) const { return (p * lanes + threadIdx.x % lanes) * PACK; }

    // Calls visit(row, group in the row, length) for this thread's groups. All threads of a block make the same number
    // of calls, so `visit` may synchronise; past the last group, `length` is zero.
    template <typename Visit>
    __device__ __forceinline__ void for_each(Visit visit) const {
        unsigned per_block = BLOCK / lanes, own = threadIdx.x / lanes;
        for (unsigned first = blockIdx.x * per_block; first < total; first += gridDim.x * per_block) {
            unsigned index = total - 1 - (first + own);  // wraps past the last group
            visit(index / per_row, int(index % per_row), index < total ? length : 0);
        }
    }

    // Replaces each value by its sum over the group's threads.
    template <int N>
    __device__ __forceinline__ void sum(float (&values)[N]) const {
#pragma unroll
        for (int n = 0; n < N; ++n) values[n] = group_sum(values[n], lanes);
        if (lanes <= WARP) return;
        __shared__ float of_warp[BLOCK / WARP][N];
        int warps = lanes / WARP, first = threadIdx.x / lanes * warps;
        __syncthreads();
#pragma unroll
        for (int n = 0; n < N; ++n) {
            if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP][n] = values[n];
            values[n] = 0;
        }
        __syncthreads();
        for (int warp = first; warp < first + warps; ++warp) {
#pragma unroll
            for (int n = 0; n < N; ++n) values[n] += of_warp[warp][n];
        }
    }
};

// The sum of `values` over the block's threads that are a multiple of `lanes` apart, in a fixed order. Only the first
// `lanes` threads get it.
__device__ __forceinline__ Floats sum_down_block(const Floats& values, int lanes) {
    __shared__ float of_thread[PACK][BLOCK];
    __syncthreads();
    FOR_PACK(i) of_thread[i][threadIdx.x] = values[i];
    __syncthreads();
    Floats total{};
    if (threadIdx.x < lanes) {
        for (int thread = threadIdx.x; thread < BLOCK; thread += lanes) FOR_PACK(i) total[i] += of_thread[i][thread];
    }
    return total;
}

// Writes this block's row of `partials`, [blocks, groups.length] or null, from each thread's sums for its pack `p`.
__device__ __forceinline__ void store_partials(float* partials, const Groups& groups, int p, const Floats& sums) {
    if (!partials) return;
    Floats total = sum_down_block(sums, groups.lanes);
    int column = groups.column(p), count = threadIdx.x < groups.lanes ? groups.length - column : 0;
    store<false>(partials + int64_t(blockIdx.x) * groups.length + column, count, total);
}
