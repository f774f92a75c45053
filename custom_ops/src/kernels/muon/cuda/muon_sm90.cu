// The iterations' products in f16, on the product kernel, for a batch of matrices that lie one below the other. Their
// sides are multiples of 64.
//
// A cluster takes a square of 256 x 256. Of a symmetric result it takes only those on and above the diagonal, and writes
// each element above the diagonal twice.
#include "../../gemm/cuda/hopper/pipeline.cuh"

constexpr int SQUARE = TILE_COLUMNS;

// out = product * A B + left_factor * A + diagonal * I. `left` is A, or null if its factor is zero.
struct Arguments {
    Operands operands;
    const __half* left;
    __half* out;
    int matrices, rows, columns, inners;
    float product, left_factor, diagonal;
};

// A symmetric product reads B as [columns, inners], and the other as [inners, columns].
template <bool SYMMETRIC> struct Squares {
    int index = blockIdx.x / 2;

    static __device__ __forceinline__ void prepare(const Arguments&) {}

    __device__ __forceinline__ Squares(const Arguments&) {}

    __device__ __forceinline__ bool next(const Arguments& a, Work& work) {
        const int downs = divide_up(a.rows, SQUARE);
        const int count = SYMMETRIC ? downs * (downs + 1) / 2 : downs * divide_up(a.columns, SQUARE);
        const int matrix = index / count;
        int down = index % count, across = 0;
        if (SYMMETRIC) {
            while (down > across) down -= ++across;
        } else {
            across = down / downs;
            down %= downs;
        }
        const int row = min(down * SQUARE + int(blockIdx.x % 2) * TILE_ROWS, a.rows), column = across * SQUARE;
        work.tile = {matrix, row, column, min(a.rows - row, TILE_ROWS), min(a.columns - column, SQUARE), a.inners};
        work.a = {matrix * a.rows + row, 0};
        work.b = SYMMETRIC ? Corner{matrix * a.rows + column, 0} : Corner{matrix * a.rows, column};
        index += gridDim.x / 2;
        return matrix < a.matrices;
    }
};

// A pair whose first `count` elements are those of `first`.
__device__ __forceinline__ uint32_t blend(uint32_t first, uint32_t rest, int count) {
    return count <= 0 ? rest : count == 1 ? (first & 0xffffu) | (rest & 0xffff0000u) : first;
}

// A piece is 64 columns of the warp's 16 rows. It passes through shared memory, as it is and then transposed.
template <bool SYMMETRIC> struct StoreHalves {
    static constexpr bool PAIRED = false;
    static constexpr int PIECES = TILE_COLUMNS / PANEL, MIRROR = WARP_ROWS * 128;

    int warp;
    // Pair i is in row `lane / 4 + i % 2 * 8`, from column `i / 2 * 8 + lane % 4 * 2`.
    uint32_t pairs[64];

    __device__ __forceinline__ StoreHalves(int warp) : warp(warp) {}

    __device__ __forceinline__ bool has_rows(const Tile& tile) const { return warp * WARP_ROWS < tile.rows; }

    static __device__ __forceinline__ int64_t offset(const Arguments& a, const Tile& tile, int row, int column) {
        return int64_t(tile.group * a.rows + row) * a.columns + column;
    }

    __device__ __forceinline__ void approach(const Arguments& a, const Tile& tile) {
        if (!SYMMETRIC || !a.left) return;
        const int lane = fresh_lane(), columns = has_rows(tile) ? tile.columns : 0;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = tile.row + warp * WARP_ROWS + half * 8 + lane / 4;
            const __half* first = a.left + offset(a, tile, row, tile.column + lane % 4 * 2);
#pragma unroll
            for (int i = 0; i < 32; i++) {
                pairs[2 * i + half] = 8 * i < columns ? *reinterpret_cast<const uint32_t*>(first + 8 * i) : 0;
            }
        }
    }

    __device__ __forceinline__ void add_to_diagonal(const Arguments& a, const Tile& tile, float (&sums)[128]) const {
        const int lane = fresh_lane();
        const int to_diagonal = tile.row + warp * WARP_ROWS + lane / 4 - (tile.column + lane % 4 * 2);
#pragma unroll
        for (int i = 0; i < 128; i++) {
            if (to_diagonal == (i / 4 - i / 2 % 2) * 8 + i % 2) sums[i] += a.diagonal;
        }
        pin_registers(sums);
    }

    __device__ __forceinline__ void take(const Arguments& a, const Tile& tile, float (&sums)[128]) {
        if (SYMMETRIC && a.left) {
#pragma unroll
            for (int i = 0; i < 64; i++) {
                const float2 left = __half22float2(*reinterpret_cast<const __half2*>(&pairs[i]));
                sums[2 * i] = a.product * sums[2 * i] + a.left_factor * left.x;
                sums[2 * i + 1] = a.product * sums[2 * i + 1] + a.left_factor * left.y;
            }
            pin_registers(sums);
            if (tile.row >= tile.column) add_to_diagonal(a, tile, sums);
        }
#pragma unroll
        for (int i = 0; i < 64; i++) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(sums[2 * i + 1]), "f"(sums[2 * i]));
    }

    // The transposed copy has rows of 32 bytes, whose halves swap in every other run of four, to spread the banks.
    static __device__ __forceinline__ uint32_t mirrored(int row, int half) { return MIRROR + row * 32 + (half ^ row / 4 % 2) * 16; }

    template <int PIECE> __device__ __forceinline__ void stage(uint32_t scratch, int lane) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t* p = pairs + 16 * PIECE + 4 * i;
            stmatrix_x4(scratch + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16, {p[0], p[1], p[2], p[3]});
            if (SYMMETRIC) {
                stmatrix_x4_trans(scratch + mirrored(16 * i + lane / 16 * 8 + lane % 8, lane / 8 % 2), {p[0], p[1], p[2], p[3]});
            }
        }
    }

    __device__ __forceinline__ void piece(const Arguments& a, const Tile& tile, int piece) const {
        if (!has_rows(tile) || piece * PANEL >= tile.columns) return;
        const int lane = fresh_lane(), row = tile.row + warp * WARP_ROWS, column = tile.column + piece * PANEL;
        const uint32_t scratch = shared_address(shared().scratch[warp]);
        __syncwarp();
        // Registers cannot be indexed.
        switch (piece) {
            case 0: stage<0>(scratch, lane); break;
            case 1: stage<1>(scratch, lane); break;
            case 2: stage<2>(scratch, lane); break;
            default: stage<3>(scratch, lane); break;
        }
        __syncwarp();
#pragma unroll 2
        for (int i = 0; i < 4; i++) {
            const int down = 4 * i + lane / 8;
            const uint4 pack = load_shared_16(scratch + down * 128 + (lane % 8 ^ down % 8) * 16);
            const int across = column + lane % 8 * 8;
            if (!SYMMETRIC || across >= row + WARP_ROWS) *reinterpret_cast<uint4*>(a.out + offset(a, tile, row + down, across)) = pack;
        }
#pragma unroll 1
        for (int i = 0; SYMMETRIC && i < 4; i++) {
            if (column + 16 * i < row) continue;
            const int down = 16 * i + lane / 2;
            uint4 pack = load_shared_16(scratch + mirrored(down, lane % 2));
            if (column + 16 * i == row) {
                // These 16 x 16 lie on the diagonal: their upper half comes from the copy that is not transposed.
                const uint4 upper = load_shared_16(scratch + lane / 2 * 128 + ((2 * i + lane % 2) ^ lane / 2 % 8) * 16);
                const int below = lane / 2 - lane % 2 * 8;
                pack = {blend(pack.x, upper.x, below), blend(pack.y, upper.y, below - 2), blend(pack.z, upper.z, below - 4),
                        blend(pack.w, upper.w, below - 6)};
            }
            *reinterpret_cast<uint4*>(a.out + offset(a, tile, column + down, row + lane % 2 * 8)) = pack;
        }
    }

    __device__ __forceinline__ void finish(const Arguments&) const {}
};

PRODUCT_KERNEL(muon_symmetric, Arguments, 2, Form<__half, false, false, false, 2>, Squares<true>, StoreHalves<true>)
PRODUCT_KERNEL(muon_apply, Arguments, 2, Form<__half, false, true, false, 2>, Squares<false>, StoreHalves<false>)
