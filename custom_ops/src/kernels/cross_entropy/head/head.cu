// What comes before and after the head's product with exponentials in its epilogue. All matrices are aligned.
#include "../row.cuh"

// The target's exponential is this power of two, which leaves most of the range above it.
constexpr float TARGET_POWER = -64.0f;
// Between these, the factors and the sums of the next products neither overflow nor underflow.
constexpr float SMALLEST = 1e-25f, LARGEST = 2e24f;
constexpr float LOG2_E = 1.4426950409f;

struct Head {
    Arguments<bf16> loss;
    Rows<bf16> hidden, table;
    float *shifts, *factors;
    Rows<float> sums;
    int rows, width, parts;
};

// A warp calls it.
__device__ float logit(const Head& a, int row, uint32_t token) {
    float sum = 0;
#pragma unroll 4
    for (int column = threadIdx.x % WARP * PACK; column < a.width; column += WARP * PACK) {
        auto x = load<true>(a.hidden[row] + column, PACK), w = load<true>(a.table[token] + column, PACK);
        FOR_PACK(i) sum += x[i] * w[i];
    }
    return lane_sum(sum);
}

// A warp for each row. One without a target gets exponentials of zero.
extern "C" __global__ void __launch_bounds__(BLOCK) head_shifts(const __grid_constant__ Head a) {
    await_earlier_kernels();
    int row = blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP;
    if (row >= a.rows) return;
    uint32_t target = a.loss.targets[row];
    float shift = target == NO_TARGET ? INFINITY : logit(a, row, target) * LOG2_E - TARGET_POWER;
    if (threadIdx.x % WARP == 0) a.shifts[row] = shift;
}

// A block for each row. Its warps all find the same sum, and so take the same way.
extern "C" __global__ void __launch_bounds__(BLOCK) head_finish(const __grid_constant__ Head a) {
    await_earlier_kernels();
    const int row = blockIdx.x;
    const uint32_t target = a.loss.targets[row];
    if (target == NO_TARGET) {
        if (threadIdx.x == 0) a.loss.losses[row] = a.factors[row] = 0.0f;
        return;
    }
    bf16* powers = a.loss.logits[row];
    float sum = 0;
    for (int part = threadIdx.x % WARP; part < a.parts; part += WARP) sum += a.sums[row][part];
    sum = lane_sum(sum);
    const float own = powers[target], c = 1.0f + 2.0f * a.loss.z_loss * (logf(sum) + a.shifts[row] / LOG2_E);
    __syncthreads();
    // A NaN needs no second look.
    if (isnan(sum) || (own >= SMALLEST && sum <= LARGEST && c >= 0.5f)) {
        if (threadIdx.x > 0) return;
        // The quotient, which is exact for a small loss, overflows for a large one.
        a.loss.losses[row] = sum < 1.0f ? logf(sum / own) : logf(sum) - logf(own);
        a.factors[row] = a.loss.scale * c / sum;
        powers[target] = bf16(own - sum / c);
        return;
    }
    for (int token = threadIdx.x / WARP; token < a.loss.vocabulary; token += BLOCK / WARP) {
        float value = logit(a, row, token);
        if (threadIdx.x % WARP == 0) powers[token] = bf16(value);
    }
    if (threadIdx.x == 0) a.factors[row] = 1.0f;
    __syncthreads();
    cross_entropy<true>(a.loss);
}

STARTS_EARLY(head_shifts)
STARTS_EARLY(head_finish)

template <typename T>
struct Scaling {
    Rows<T> from, to;
    const float* factors;
    int rows, columns;
};

template <bool FAST, typename T>
__device__ void scale_rows(const Scaling<T>& a) {
    auto [row, column, count] = Element(a.rows, a.columns);
    if (count <= 0) return;
    auto values = load<FAST>(a.from[row] + column, count);
    Floats out;
    FOR_PACK(i) out[i] = a.factors[row] * values[i];
    store<FAST>(a.to[row] + column, count, out);
}

PACKED_KERNEL(scale_rows, Scaling, (BLOCK), scale_rows)
