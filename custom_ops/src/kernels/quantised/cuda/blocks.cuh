// Reading the block formats, eight values of a row at a time.
#pragma once

#include <cuda_fp16.h>

#include "common.cuh"
#include "trellis.cuh"

enum class Format { q8, q4, trellis };

template <Format FORMAT>
constexpr int LENGTH = FORMAT == Format::trellis ? trellis::LENGTH : 32;
template <Format FORMAT>
constexpr int BYTES = FORMAT == Format::trellis ? 36 : FORMAT == Format::q8 ? 34 : 18;

// The lanes of a warp ask for different levels, which constant memory would give one at a time.
template <Format FORMAT>
__device__ const float* shared_levels(const float* given) {
    __shared__ float levels[trellis::LEVELS];
    if constexpr (FORMAT == Format::trellis) {
        if (threadIdx.x < trellis::LEVELS) levels[threadIdx.x] = given[threadIdx.x];
        __syncthreads();
    }
    return levels;
}

template <int N>
__device__ void load_floats(const float* source, float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
        float4 four = *reinterpret_cast<const float4*>(source + i);
        values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
}

// The `quarter`th 8 values of a block. q4_0 has its first 16 in the low nibbles.
template <Format FORMAT>
__device__ void expand_with_step(const uint16_t* block, int quarter, float (&values)[8]) {
    float step = __half2float(__ushort_as_half(block[0]));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        uint32_t byte = block[1 + 4 * (FORMAT == Format::q8 ? quarter : quarter % 2) + i / 2] >> (i % 2 * 8);
        uint32_t code = FORMAT == Format::q8 ? (byte & 255) ^ 128 : byte >> (quarter / 2 * 4) & 15;
        // As the low bits of 2^23, which is faster than a conversion.
        values[i] = (__uint_as_float(0x4b000000u | code) - (0x1p23f + (FORMAT == Format::q8 ? 128 : 8))) * step;
    }
}

// A row's `pack`th 8 values. Those of the trellis still lack their rotation and their column scales.
template <Format FORMAT>
__device__ void expand_pack(const uint8_t* row, uint32_t pack, const float* levels, float (&values)[8]) {
    constexpr int PACKS_A_BLOCK = LENGTH<FORMAT> / 8;
    const uint8_t* block = row + pack / PACKS_A_BLOCK * BYTES<FORMAT>;
    if constexpr (FORMAT == Format::trellis) {
        trellis::expand(reinterpret_cast<const uint32_t*>(block), pack % PACKS_A_BLOCK, levels, values);
    } else {
        expand_with_step<FORMAT>(reinterpret_cast<const uint16_t*>(block), pack % PACKS_A_BLOCK, values);
    }
}
