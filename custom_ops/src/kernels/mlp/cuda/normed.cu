// What a product needs to absorb the RMSNorm of its input: each row's scale, and its matrix times the norm's weights.
// All matrices are aligned.
#include "packs.cuh"

struct Arguments {
    Rows<bf16> x, matrix, folded;
    const float* weight;
    float* row_scales;
    int tokens, outputs, width;
    float eps, scale;
};

// A warp takes a row: first those of x, from the last up, and then those of the matrix.
extern "C" __global__ void __launch_bounds__(BLOCK) norm_fold(Arguments a) {
    await_earlier_kernels();
    const int index = blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP, first = threadIdx.x % WARP * PACK;
    if (index < a.tokens) {
        const int row = a.tokens - 1 - index;
        float squares = 0;
#pragma unroll 4
        for (int column = first; column < a.width; column += WARP * PACK) {
            auto x = load<true>(a.x[row] + column, PACK);
            FOR_PACK(i) squares += x[i] * x[i];
        }
        squares = lane_sum(squares);
        if (first == 0) a.row_scales[row] = a.scale * rsqrtf(squares / a.width + a.eps);
    } else if (const int row = index - a.tokens; row < a.outputs) {
#pragma unroll 4
        for (int column = first; column < a.width; column += WARP * PACK) {
            auto values = load<true>(a.matrix[row] + column, PACK);
            Floats out;
            FOR_PACK(i) out[i] = values[i] * a.weight[column + i];
            store<true>(a.folded[row] + column, PACK, out);
        }
    }
}

STARTS_EARLY(norm_fold)
