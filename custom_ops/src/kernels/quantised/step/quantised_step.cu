// A block takes ROWS rows of the weight and up to TOKENS of x. Its threads share out the columns, 8 at a time.
#include "../cuda/blocks.cuh"
#include "early.cuh"

constexpr int THREADS = 128, ROWS = 4, TOKENS = 4;

template <typename T>
struct Arguments {
    Rows<T> x, plus, out;
    const uint8_t* bytes;
    const float* column_scales;
    uint32_t tokens, rows, columns, row_bytes;
    float alpha, beta;
    float levels[trellis::LEVELS];
};

#define FOR(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)

template <Format FORMAT, typename T>
__device__ void step(const Arguments<T>& a) {
    struct alignas(16) Eight {
        T at[8];
    };
    __shared__ float of_warp[THREADS / WARP][TOKENS][ROWS];
    const float* levels = shared_levels<FORMAT>(a.levels);
    uint32_t top = blockIdx.x * ROWS, first_token = blockIdx.y * TOKENS, packs = a.columns / 8;
    int tokens = min(a.tokens - first_token, TOKENS);
    float sums[TOKENS][ROWS] = {};
    await_earlier_kernels_alone();
    // The trellis needs whole warps, so a lane past the end expands the last pack, and multiplies it by zeros.
    for (uint32_t own = threadIdx.x; own - threadIdx.x % WARP < packs; own += THREADS) {
        uint32_t pack = min(own, packs - 1);
        float w[ROWS][8], scales[8];
        FOR(row, ROWS) expand_pack<FORMAT>(a.bytes + uint64_t(min(top + row, a.rows - 1)) * a.row_bytes, pack, levels, w[row]);
        if constexpr (FORMAT == Format::trellis) load_floats(a.column_scales + 8 * pack, scales);
        FOR(token, TOKENS) {
            if (token >= tokens) continue;
            Eight stored = reinterpret_cast<const Eight*>(a.x[first_token + token])[pack];
            float x[8];
            FOR(i, 8) x[i] = own < packs ? float(stored.at[i]) : 0.0f;
            if constexpr (FORMAT == Format::trellis) {
                // The rotation is symmetric, so it may turn x in place of every row.
                FOR(i, 8) x[i] *= scales[i];
                trellis::rotate(x);
            }
            FOR(i, 8) FOR(row, ROWS) sums[token][row] += x[i] * w[row][i];
        }
    }
    FOR(token, TOKENS) if (token < tokens) FOR(row, ROWS) {
        float sum = lane_sum(sums[token][row]);
        if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP][token][row] = sum;
    }
    __syncthreads();
    uint32_t token = threadIdx.x / ROWS, row = threadIdx.x % ROWS;
    if (token >= tokens || top + row >= a.rows) return;
    float sum = 0;
    FOR(warp, THREADS / WARP) sum += of_warp[warp][token][row];
    float term = a.plus ? a.beta * float(a.plus[first_token + token][top + row]) : 0.0f;
    a.out[first_token + token][top + row] = T(a.alpha * sum + term);
}

#define KERNEL(format, name, T)                                                       \
    extern "C" __global__ void __launch_bounds__(THREADS)                             \
        quantised_step_##format##_##name(const __grid_constant__ Arguments<T> a) {    \
        step<Format::format>(a);                                                      \
    }                                                                                 \
    STARTS_EARLY(quantised_step_##format##_##name)
#define KERNELS(format)        \
    KERNEL(format, f32, float) \
    KERNEL(format, bf16, bf16)

KERNELS(q8)
KERNELS(q4)
KERNELS(trellis)
