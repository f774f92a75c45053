// Column sums in a fixed order: how a parameter's gradient is gathered without float atomics.
#include "common.cuh"
#include "early.cuh"

struct ColumnSums {
    const float* values;  // [rows, columns]
    float* sums;          // [gridDim.y, columns]
    int rows, columns, rows_per_block, accumulate;
};

extern "C" __global__ void __launch_bounds__(WARP * WARP) column_sums(ColumnSums a) {
    __shared__ float of_warp[WARP][WARP + 1];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, first_column = blockIdx.x * WARP;
    int first = blockIdx.y * a.rows_per_block, end = first + min(a.rows_per_block, a.rows - first);
    float sum = 0;
    await_earlier_kernels();
    if (first_column + lane < a.columns) {
#pragma unroll 8
        for (int row = first + warp; row < end; row += WARP) sum += a.values[int64_t(row) * a.columns + first_column + lane];
    }
    of_warp[warp][lane] = sum;
    __syncthreads();
    sum = lane_sum(of_warp[lane][warp]);
    if (lane == 0 && first_column + warp < a.columns) {
        float* target = a.sums + int64_t(blockIdx.y) * a.columns + first_column + warp;
        *target = a.accumulate ? *target + sum : sum;
    }
}
STARTS_EARLY(column_sums)
