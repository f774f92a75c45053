// A small bf16 product. A warp holds a 16 x 16 tile of the output and loads its fragments straight from global memory.
// Where the inner size is long, several warps share a tile, and their sums are added in a fixed order.
//
// A product does not care in which order it meets its indices. They are dealt to the 8 x 8 blocks of a fragment in pairs,
// so that the pairs that one lane holds of all the blocks are neighbours in memory, and take one wide load or store.
#include "common.cuh"
#include "mma.cuh"

// small.rs repeats the first three.
constexpr int WARPS = 8;
constexpr int TILE = 16;
// The inner indices that a warp loads before it waits for any.
constexpr int STRETCH = 64;
constexpr int SLAB = 32;

// The index at `place` of block number `block`, when indices are dealt to BLOCKS blocks.
template <int BLOCKS>
__device__ int dealt(int block, int place) {
    return place / 2 * 2 * BLOCKS + 2 * block + place % 2;
}

// A lane's pairs of TILE outer by SLAB inner indices, as [outer block][inner block].
using Slab = uint32_t[2][4];

// `a` or `b`. Its outer index is the output's row for `a`, and the output's column for `b`.
struct Factor {
    Rows<const bf16> rows;
    int outers;
    // Whether a stored row runs along the inner index. Rows start and end on multiples of 16 bytes.
    int along_inner;

    // The blocks as they are stored, with zeros outside the matrix.
    template <bool ALONG_INNER>
    __device__ void load(Slab& slab, int outer, int inner, int inners, int lane) const {
        if (ALONG_INNER) {
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                int row = outer + dealt<2>(i, lane / 4), column = inner + lane % 4 * 8;
                uint4 pairs = {};
                if (row < outers && column < inners) pairs = *reinterpret_cast<const uint4*>(rows[row] + column);
                slab[i][0] = pairs.x, slab[i][1] = pairs.y, slab[i][2] = pairs.z, slab[i][3] = pairs.w;
            }
        } else {
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                int row = inner + dealt<4>(j, lane / 4), column = outer + lane % 4 * 4;
                uint2 pairs = {};
                if (row < inners && column < outers) pairs = *reinterpret_cast<const uint2*>(rows[row] + column);
                slab[0][j] = pairs.x, slab[1][j] = pairs.y;
            }
        }
    }
};

__device__ void transpose_blocks(Slab& slab) {
#pragma unroll
    for (int i = 0; i < 8; ++i) slab[i / 4][i % 4] = movmatrix_trans(slab[i / 4][i % 4]);
}

template <typename Out>
struct Arguments {
    // `b` runs along the inner index only if `a` does.
    Factor a, b;
    // Aligned as the factors are. `plus` may be null, or `out`.
    Rows<Out> plus, out;
    float alpha, beta;
    int inners;
    // Two to this power of warps share a tile.
    int split_bits;
};

// A lane's neighbouring outputs in one row.
template <typename T>
struct alignas(4 * sizeof(T)) Four {
    T values[4];
};

// Adds a split's terms to the C fragments of the tile at (row, column), one for each of its two blocks of columns.
// The layouts are constants: were they not, moves between registers would wait for each load.
template <bool A_ALONG_INNER, bool B_ALONG_INNER, typename Out>
__device__ void add_terms(float (&sums)[2][4], const Arguments<Out>& p, int row, int column, int split, int lane) {
    for (int first = split * STRETCH; first < p.inners; first += STRETCH << p.split_bits) {
        Slab a[STRETCH / SLAB], b[STRETCH / SLAB];
#pragma unroll
        for (int s = 0; s < STRETCH / SLAB; ++s) {
            p.a.template load<A_ALONG_INNER>(a[s], row, first + s * SLAB, p.inners, lane);
            p.b.template load<B_ALONG_INNER>(b[s], column, first + s * SLAB, p.inners, lane);
        }
#pragma unroll
        for (int s = 0; s < STRETCH / SLAB; ++s) {
            if (!A_ALONG_INNER) transpose_blocks(a[s]);
            if (!B_ALONG_INNER) transpose_blocks(b[s]);
#pragma unroll
            for (int j = 0; j < 4; j += 2) {
                uint32_t left[4] = {a[s][0][j], a[s][1][j], a[s][0][j + 1], a[s][1][j + 1]};
                mma_bf16(sums[0], left, b[s][0][j], b[s][0][j + 1]);
                mma_bf16(sums[1], left, b[s][1][j], b[s][1][j + 1]);
            }
        }
    }
}

// The grid is (groups of tiles along a row, rows of tiles).
template <typename Out>
__device__ void product(const Arguments<Out>& p) {
    __shared__ Four<float> partial[WARPS][2][WARP];
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, splits = 1 << p.split_bits, split = warp & (splits - 1);
    int row = blockIdx.y * TILE, column = ((blockIdx.x * WARPS + warp) >> p.split_bits) * TILE;

    float sums[2][4] = {};
    if (p.a.along_inner && p.b.along_inner) {
        add_terms<true, true>(sums, p, row, column, split, lane);
    } else if (p.a.along_inner) {
        add_terms<true, false>(sums, p, row, column, split, lane);
    } else {
        add_terms<false, false>(sums, p, row, column, split, lane);
    }
    Four<float> own[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) own[i] = {sums[0][2 * i], sums[0][2 * i + 1], sums[1][2 * i], sums[1][2 * i + 1]};
    if (splits > 1) {
        partial[warp][0][lane] = own[0], partial[warp][1][lane] = own[1];
        __syncthreads();
        if (split > 0) return;
    }

#pragma unroll
    for (int i = 0; i < 2; ++i) {
        int own_row = row + dealt<2>(i, lane / 4), own_column = column + lane % 4 * 4;
        if (own_row >= p.a.outers || own_column >= p.b.outers) continue;
        Four<Out> four = {};
        if (p.plus) four = *reinterpret_cast<const Four<Out>*>(p.plus[own_row] + own_column);
#pragma unroll
        for (int other = 1; other < WARPS; ++other) {
            if (other >= splits) break;
            Four<float> theirs = partial[warp + other][i][lane];
#pragma unroll
            for (int j = 0; j < 4; ++j) own[i].values[j] += theirs.values[j];
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            four.values[j] = static_cast<Out>(p.alpha * own[i].values[j] + p.beta * static_cast<float>(four.values[j]));
        }
        *reinterpret_cast<Four<Out>*>(p.out[own_row] + own_column) = four;
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP) gemm_small(Arguments<bf16> p) { product(p); }

extern "C" __global__ void __launch_bounds__(WARPS * WARP) gemm_small_to_f32(Arguments<float> p) { product(p); }
