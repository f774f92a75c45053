// Quantising takes a thread for each block. Expanding takes one for 8 columns, a wide store, of a few rows.
//
// Where a rounding decides a code, the arithmetic is spelt with intrinsics: a fused multiply-add would round otherwise
// than a CPU does.
#include "blocks.cuh"

constexpr int THREADS = 256;
constexpr int ROWS_A_THREAD = 4;

template <typename T>
struct Arguments {
    T* values;
    uint8_t* bytes;
    const float* column_scales;
    const uint32_t* offsets;
    uint32_t first_row, rows, columns, row_bytes, rows_an_expert;
    float levels[trellis::LEVELS];
};

template <Format FORMAT>
__device__ void quantise_with_step(const float (&values)[32], uint16_t* block) {
    float most = 0.0f;
#pragma unroll
    for (int i = 0; i < 32; ++i) most = fabsf(values[i]) > fabsf(most) ? values[i] : most;
    float step = FORMAT == Format::q8 ? __fdiv_rn(fabsf(most), 127.0f) : most * -0.125f;
    float inverse = step == 0.0f ? 0.0f : __frcp_rn(step);
    auto nibble = [&](int i) { return min(__float2uint_rz(__fadd_rn(__fmul_rn(values[i], inverse), 8.5f)), 15u); };
    auto byte = [&](int i) -> uint32_t {
        if constexpr (FORMAT == Format::q4) return nibble(i) | nibble(i + 16) << 4;
        else return max(-128, min(__float2int_rz(roundf(__fmul_rn(values[i], inverse))), 127)) & 255;
    };
    block[0] = __half_as_ushort(__float2half_rn(step));
#pragma unroll
    for (int i = 0; i < BYTES<FORMAT> / 2 - 1; ++i) block[1 + i] = byte(2 * i) | byte(2 * i + 1) << 8;
}

template <Format FORMAT>
__device__ void quantise(const Arguments<float>& a) {
    const float* levels = shared_levels<FORMAT>(a.levels);
    uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    uint32_t blocks = a.columns / LENGTH<FORMAT>;
    uint32_t row = index / blocks;
    uint32_t in_row = index % blocks;
    if (row >= a.rows) return;
    uint8_t* block = a.bytes + uint64_t(row) * a.row_bytes + in_row * BYTES<FORMAT>;
    float values[LENGTH<FORMAT>];
    load_floats(a.values + uint64_t(index) * LENGTH<FORMAT>, values);
    if constexpr (FORMAT == Format::trellis) {
        const float* scales = a.column_scales + in_row * trellis::LENGTH;
#pragma unroll
        for (int i = 0; i < trellis::LENGTH; ++i) values[i] = __fdiv_rn(values[i], scales[i]);
        trellis::quantise(values, levels, reinterpret_cast<uint32_t*>(block));
    } else {
        quantise_with_step<FORMAT>(values, reinterpret_cast<uint16_t*>(block));
        bool is_before_padding = in_row == blocks - 1 && blocks * BYTES<FORMAT> < a.row_bytes;
        if (is_before_padding) *reinterpret_cast<uint16_t*>(block + BYTES<FORMAT>) = 0;
    }
}

__device__ void store_eight(float* target, const float (&values)[8]) {
    reinterpret_cast<float4*>(target)[0] = make_float4(values[0], values[1], values[2], values[3]);
    reinterpret_cast<float4*>(target)[1] = make_float4(values[4], values[5], values[6], values[7]);
}

__device__ void store_eight(bf16* target, const float (&values)[8]) {
    auto pair = [&](int i) {
        __nv_bfloat162_raw both = __floats2bfloat162_rn(values[i], values[i + 1]);
        return uint32_t(both.x) | uint32_t(both.y) << 16;
    };
    *reinterpret_cast<uint4*>(target) = make_uint4(pair(0), pair(2), pair(4), pair(6));
}

template <Format FORMAT, typename T>
__device__ void expand(const Arguments<T>& a) {
    const float* levels = shared_levels<FORMAT>(a.levels);
    uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    uint32_t top = index / (a.columns / 8) * ROWS_A_THREAD;
    uint32_t pack = index % (a.columns / 8);
    uint32_t bottom = min(top + ROWS_A_THREAD, a.rows);
    bool is_wanted = top < bottom;
    if (a.offsets && is_wanted) {
        auto expert = [&](uint32_t row) { return (a.first_row + row) / a.rows_an_expert; };
        is_wanted = a.offsets[expert(top)] != a.offsets[expert(bottom - 1) + 1];
    }
    // The trellis needs whole warps, so a lane past the end expands the last row, and stores nothing.
    if (!__any_sync(ALL_LANES, is_wanted)) return;
    float scales[8];
    if constexpr (FORMAT == Format::trellis) load_floats(a.column_scales + 8 * pack, scales);
    float values[ROWS_A_THREAD][8];
#pragma unroll
    for (int row = 0; row < ROWS_A_THREAD; ++row) {
        expand_pack<FORMAT>(a.bytes + uint64_t(min(top + row, a.rows - 1)) * a.row_bytes, pack, levels, values[row]);
        if constexpr (FORMAT == Format::trellis) {
            trellis::rotate(values[row]);
#pragma unroll
            for (int i = 0; i < 8; ++i) values[row][i] *= scales[i];
        }
    }
#pragma unroll
    for (int row = 0; row < ROWS_A_THREAD; ++row) {
        if (top + row < bottom) store_eight(a.values + uint64_t(top + row) * a.columns + 8 * pack, values[row]);
    }
}

#define KERNEL(verb, format, name, T)                                     \
    extern "C" __global__ void __launch_bounds__(THREADS)                 \
        verb##_##format##_##name(const __grid_constant__ Arguments<T> a) { \
        verb<Format::format>(a);                                          \
    }
#define KERNELS(format)                  \
    KERNEL(quantise, format, f32, float) \
    KERNEL(expand, format, f32, float)   \
    KERNEL(expand, format, bf16, bf16)

KERNELS(q8)
KERNELS(q4)
KERNELS(trellis)
