// A grouped product whose summed axis is an adapter's rank. The time goes to writing the result, so it needs no tiles:
// a thread keeps the weights of one pack of columns in registers, and goes down a strip of rows.
#include "problem.cuh"

constexpr int MAX_RANK = 8, STRIP = 64;

template <bool FAST, typename T>
__device__ void thin(const Product<T>& a) {
    __shared__ __align__(16) float x[STRIP][MAX_RANK];
    __shared__ uint32_t experts[STRIP];
    int first = blockIdx.x * STRIP, rows = min(STRIP, int(a.offsets[a.experts]) - first);
    for (int i = threadIdx.x; i < rows * MAX_RANK; i += blockDim.x) {
        int r = i / MAX_RANK, j = i % MAX_RANK;
        x[r][j] = j < a.inner ? a.alpha * float(a.x[first + r][j]) : 0.0f;
        if (j == 0) experts[r] = a.row_experts[first + r];
    }
    __syncthreads();
    int column = (blockIdx.y * blockDim.x + threadIdx.x) * PACK, count = a.columns - column;
    if (count <= 0) return;
    int64_t along_inner = a.transposed ? a.columns : 1, along_columns = a.transposed ? 1 : a.inner;
    for (int r = 0; r < rows;) {
        uint32_t expert = experts[r];
        const T* own = a.w.rows.data + int64_t(expert) * a.inner * a.columns + column * along_columns;
        Floats w[MAX_RANK];
#pragma unroll
        for (int j = 0; j < MAX_RANK; ++j) {
            FOR_PACK(i) w[j][i] = j < a.inner && i < count ? float(own[j * along_inner + i * along_columns]) : 0.0f;
        }
        for (; r < rows && experts[r] == expert; ++r) {
            Floats sums{};
#pragma unroll
            for (int j = 0; j < MAX_RANK; ++j) FOR_PACK(i) sums[i] += x[r][j] * w[j][i];
            store<FAST>(a.out[first + r] + column, count, sums);
        }
    }
}

PACKED_KERNEL(experts_thin, Product, (BLOCK, 2), thin)
