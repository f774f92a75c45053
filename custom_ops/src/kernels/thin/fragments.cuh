// The operands of the thin products, as fragments of the tensor cores that come straight from global memory.
//
// A warp works on 16 tokens, 16 ranks and a slab of 32 columns at a time. A product does not care in which order it meets
// its indices, so they are dealt to the 8 x 8 blocks in pairs, and a lane's pairs are neighbours in memory. With
// g = lane / 4 and t = lane % 4, column block j has the columns 8 t + 2 j + {0, 1}, and rank block h the ranks
// 4 t + 2 h + {0, 1}.
#pragma once

#include "common.cuh"
#include "early.cuh"
#include "mma.cuh"

// cuda.rs repeats these.
constexpr int MAX_SPANS = 8;
constexpr int TOKENS = 16;
constexpr int RANKS = 16;
constexpr int SLAB = 32;

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)

__device__ __forceinline__ int lane_g() { return threadIdx.x % WARP / 4; }
__device__ __forceinline__ int lane_t() { return threadIdx.x % 4; }

// The index at `place` of block number `block`, when indices are dealt to BLOCKS blocks.
template <int BLOCKS>
__device__ __forceinline__ int dealt(int block, int place) {
    return place / 2 * 2 * BLOCKS + 2 * block + place % 2;
}

// Two by four blocks of pairs.
struct Blocks {
    uint32_t at[2][4] = {};

    __device__ void set_row(int i, uint4 pairs) { at[i][0] = pairs.x, at[i][1] = pairs.y, at[i][2] = pairs.z, at[i][3] = pairs.w; }

    __device__ Blocks transposed() const {
        Blocks other;
        UNROLLED(i, 2) UNROLLED(j, 4) other.at[i][j] = movmatrix_trans(at[i][j]);
        return other;
    }
};

// Mirrors `KernelSpan` in cuda.rs. A wide matrix is read in whole packs of eight columns, so it is the span's own
// matrix that has zeros outside the span.
struct Span {
    Rows<const bf16> matrix;
    Rows<float> gradient;
    int begin, end, first_rank, ranks;
    int by_rank;  // Whether the matrix and its gradient are stored as [ranks, columns], and not as [columns, ranks].
    float scale;
    int is_first;  // Whether no earlier span has its ranks.

    __device__ int first_column() const { return begin & -8; }
    __device__ int chunks() const { return (ranks + RANKS - 1) / RANKS; }
    __device__ int strips(int columns) const { return (end - first_column() + columns - 1) / columns; }

    // [rank block][column block], as they are stored. `rank` counts within the span.
    template <bool BY_RANK>
    __device__ Blocks load(int rank, int column) const {
        Blocks blocks;
        if (BY_RANK) {
            UNROLLED(h, 2) {
                int own_rank = rank + dealt<2>(h, lane_g()), own = column + 8 * lane_t();
                if (own_rank < ranks && begin <= own && own < end) {
                    blocks.set_row(h, *reinterpret_cast<const uint4*>(matrix[own_rank] + own - begin));
                }
            }
        } else {
            UNROLLED(j, 4) {
                int own = column + dealt<4>(j, lane_g()), own_rank = rank + 4 * lane_t();
                uint2 pairs = {};
                if (own_rank < ranks && begin <= own && own < end) {
                    pairs = *reinterpret_cast<const uint2*>(matrix[own - begin] + own_rank);
                }
                blocks.at[0][j] = pairs.x, blocks.at[1][j] = pairs.y;
            }
        }
        return blocks;
    }

    // Asks for the part of the matrix, or of its gradient, that belongs to a slab and a chunk of ranks. A warp calls it.
    template <typename T>
    __device__ void prefetch(Rows<T> stored, int rank, int column) const {
        int lane = threadIdx.x % WARP;
        int own_rank = by_rank ? rank + lane / 2 : rank, own = by_rank ? column + lane % 2 * 16 : column + lane;
        if (own_rank >= ranks || own < begin || own >= end) return;
        prefetch_l2(by_rank ? stored[own_rank] + own - begin : stored[own - begin] + own_rank);
    }

    __device__ void add_to_gradient(int rank, int column, float sum) const {
        if (rank >= ranks || column < begin || column >= end) return;
        (by_rank ? gradient[rank][column - begin] : gradient[column - begin][rank]) += scale * sum;
    }
};

// [half of the tokens][column block], with zeros from the token `tokens` and the column `end` on.
__device__ __forceinline__ Blocks load_wide(Rows<const bf16> wide, int token, int tokens, int column, int end) {
    Blocks blocks;
    UNROLLED(i, 2) {
        int row = token + lane_g() + 8 * i, own = column + 8 * lane_t();
        if (row < tokens && own < end) blocks.set_row(i, *reinterpret_cast<const uint4*>(wide[row] + own));
    }
    return blocks;
}

// An A fragment of tokens by ranks.
struct Narrow {
    uint32_t at[4] = {};

    __device__ Narrow() {}

    __device__ Narrow(Rows<const bf16> narrow, int token, int tokens, const Span& span, int rank) {
        UNROLLED(i, 2) {
            int row = token + lane_g() + 8 * i, own = rank + 4 * lane_t();
            if (row >= tokens || own >= span.ranks) continue;
            uint2 pairs = *reinterpret_cast<const uint2*>(narrow[row] + span.first_rank + own);
            at[i] = pairs.x, at[i + 2] = pairs.y;
        }
    }
};

// sums[h][2 i + e], of token g + 8 i and rank 4 t + 2 h + e, gains wide times matrix. That has a rank in each row.
__device__ __forceinline__ void add_narrowed(float (&sums)[2][4], const Blocks& wide, const Blocks& matrix) {
    UNROLLED(half, 2) UNROLLED(h, 2) {
        int j = 2 * half;
        uint32_t a[4] = {wide.at[0][j], wide.at[1][j], wide.at[0][j + 1], wide.at[1][j + 1]};
        mma_bf16(sums[h], a, matrix.at[h][j], matrix.at[h][j + 1]);
    }
}

// sums[j][2 h + e], of rank `dealt<2>(h, g)` and column 8 t + 2 j + e, gains narrow' times wide.
__device__ __forceinline__ void add_outer(float (&sums)[4][4], const Narrow& narrow, const Blocks& wide) {
    uint32_t a[4];
    UNROLLED(i, 4) a[i] = movmatrix_trans(narrow.at[i % 2 * 2 + i / 2]);
    Blocks by_token = wide.transposed();
    UNROLLED(j, 4) mma_bf16(sums[j], a, by_token.at[0][j], by_token.at[1][j]);
}
