#include "packs.cuh"

template <typename T>
struct ScaledCopy {
    Rows<T> from, to;
    float factor;
    int rows, columns;
};

template <typename T>
using Copies = const ScaledCopy<T>*;

// The grid is (copies, the blocks that share one).
template <bool FAST, typename T>
__device__ void copies(Copies<T> all) {
    const ScaledCopy<T> own = all[blockIdx.x];
    const unsigned packs = (own.columns + PACK - 1) / PACK;
    for (unsigned index = blockIdx.y * BLOCK + threadIdx.x; index < own.rows * packs; index += gridDim.y * BLOCK) {
        int row = index / packs, column = index % packs * PACK;
        auto values = load<FAST>(own.from[row] + column, own.columns - column);
        Floats out;
        FOR_PACK(i) out[i] = own.factor * values[i];
        store<FAST>(own.to[row] + column, own.columns - column, out);
    }
}

PACKED_KERNEL(copies, Copies, (BLOCK), copies)
