// A checksum of a matrix's bits, as words of 16, a block for each row. Integer sums do not depend on their order.
#include "common.cuh"

struct Checksum {
    Rows<uint16_t> matrix;
    unsigned long long* sum;
    int columns;
};

extern "C" __global__ void checksum(Checksum a) {
    unsigned long long sum = 0;
#pragma unroll 4
    for (int column = threadIdx.x; column < a.columns; column += blockDim.x) {
        // An odd weight that differs from place to place, so that two changes do not cancel.
        unsigned long long weight = (uint64_t(blockIdx.x) * a.columns + column + 1) * 0x9e3779b97f4a7c15ull;
        sum += ((weight ^ weight >> 29) | 1) * a.matrix[blockIdx.x][column];
    }
    for (int step = WARP / 2; step > 0; step /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    if (threadIdx.x % WARP == 0) atomicAdd(a.sum, sum);
}
