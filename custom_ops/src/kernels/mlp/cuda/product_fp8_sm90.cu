// The two products of an MLP in FP8 that have SwiGLU or its gradient in their epilogue, and write FP8 themselves. They
// compute what a product followed by activation_fp8.cu does, and find their scales in the phases of scale.cuh.

#include "../../fp8/scale.cuh"
#include "../../gemm/cuda/hopper/epilogues.cuh"
#include "../../gemm/cuda/hopper/pipeline.cuh"
#include "../../gemm/cuda/hopper/schedules.cuh"

// A matrix in FP8. What is not wanted is null.
struct Fp8Matrix {
    Rows<uint8_t> rows, transposed;
    ScaleRecord* record;
};

struct Arguments {
    Operands operands;
    Shape shape;
    Scaling scaling;
    const ScaleRecord *of_a, *of_b;
    // [gate, up] or [d_gate, d_up], then SiLU(gate) up.
    Fp8Matrix merged, activated;
    // [gate, up], which only the gradient reads.
    Fp8Matrix kept;
    int phase;
};

// `shared().factors`.
struct Factors {
    float product, merged, activated, kept;

    __device__ __forceinline__ Factors() {
        const uint4 v = load_shared_16(shared_address(shared().factors));
        product = __uint_as_float(v.x), merged = __uint_as_float(v.y);
        activated = __uint_as_float(v.z), kept = __uint_as_float(v.w);
    }
};

// In a SAMPLE, the two blocks of a cluster take the two sampled bands.
template <typename F, int COLUMNS> struct PhaseRows : GroupsOfRows<F, COLUMNS> {
    using All = GroupsOfRows<F, COLUMNS>;
    using All::All;
    static_assert(F::CLUSTER == 2 && BAND_ROWS == TILE_ROWS && SLOT_ROWS == WARP_ROWS);

    __device__ __forceinline__ bool next(const Arguments& arguments, Work& work) {
        if (arguments.phase != SAMPLE) return All::next(arguments, work);
        const Shape& shape = arguments.shape;
        const int row = sampled_row(blockIdx.x % 2 * BAND_ROWS, shape.rows), column = this->index * COLUMNS;
        work.tile = {0, row, column, min(shape.rows - row, TILE_ROWS), min(shape.columns - column, COLUMNS), shape.inners};
        work.a = {row, 0};
        work.b = {column, 0};
        this->index += gridDim.x / 2;
        return column < shape.columns;
    }
};

// Rounds values to FP8, and keeps the largest size.
template <int FORMAT> struct Rounder {
    float peak = 0.0f;

    __device__ __forceinline__ uint2 eight(const float (&x)[8], float scale) {
        const auto larger = [&](int i) { return fmaxf(fabsf(x[i]), fabsf(x[i + 1])); };
        peak = fmaxf(peak, fmaxf(fmaxf(larger(0), larger(2)), fmaxf(larger(4), larger(6))));
        const auto pair = [&](int i) { return to_fp8x2<FORMAT>(x[i] * scale, x[i + 1] * scale); };
        return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
    }

    // A warp's rows are in the same slot in every tile.
    __device__ __forceinline__ void report(ScaleRecord* record, int phase, int warp) const {
        Scaler scaler(record, FORMAT, phase);
        scaler.see(peak);
        scaler.report(warp * WARP_ROWS);
    }
};

template <int SLOTS, int APART, int FORMAT> struct RoundingSlabs : Slabs<SLOTS, APART> {
    static constexpr int MERGED_FORMAT = FORMAT;

    Rounder<FORMAT> merged;
    Rounder<E4M3> activated;

    using Slabs<SLOTS, APART>::Slabs;

    __device__ __forceinline__ void finish(const Arguments& arguments) const {
        merged.report(arguments.merged.record, arguments.phase, this->warp);
        activated.report(arguments.activated.record, arguments.phase, this->warp);
    }
};

// The operands' scales are powers of two, so they can follow the rounding to bf16.
__device__ __forceinline__ void unpack(float (&x)[8], const Pack& pack, float factor) { FOR_PACK(i) x[i] = pack[i] * factor; }

__device__ __forceinline__ void unpack(float (&x)[8], uint2 e4m3, float factor) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const float2 pair = from_e4m3x2((i < 4 ? e4m3.x : e4m3.y) >> i % 4 * 8);
        x[i] = pair.x * factor, x[i + 1] = pair.y * factor;
    }
}

// As `Swiglu`.
struct SwigluFp8 : RoundingSlabs<2, 2, E4M3> {
    static constexpr int PIECES = UNITS;

    using RoundingSlabs::RoundingSlabs;

    __device__ __forceinline__ void piece(const Arguments& arguments, const Tile&, uint32_t unit) {
        const Factors factors;
        const Pack gates[2] = {read(unit, 0), read(unit, 1)}, ups[2] = {read(unit, 0, 1), read(unit, 1, 1)};
        refill(unit);
#pragma unroll
        for (int pass = 0; pass < 2; pass++) {
            const Spot spot = first.of(slab_of(unit), pass);
            const bool stores = spot.inside() && arguments.phase != SAMPLE;
            float gate[8], up[8], out[8];
            unpack(gate, gates[pass], factors.product);
            sigmoids(out, gate);
            unpack(up, ups[pass], factors.product);
            FOR_PACK(i) out[i] = gate[i] * out[i] * up[i];
            store_8(spot.in(arguments.merged.rows), merged.eight(gate, factors.merged), stores);
            store_8(spot.in(arguments.merged.rows, arguments.shape.columns), merged.eight(up, factors.merged), stores);
            store_8(spot.in(arguments.activated.rows), activated.eight(out, factors.activated), stores && arguments.activated.rows);
        }
    }
};

// It moves more bytes than its product has time for, so it gives up a stage to move them in whole pairs of sectors.
//
// Two pieces take a panel of 64 columns, of which lane (g, t) has rows 2g and 2g + 1 and columns 16t to 16t + 15. The
// lane's gate and up wait in its inbox, and its d_gate and d_up replace them there. A byte of each of its two rows makes a
// 16-bit unit, which `stmatrix` can transpose; the warpgroup gathers its 64 rows of each column before it stores them.
struct SwigluGradientFp8 : RoundingSlabs<1, 4, E5M2> {
    static constexpr int PIECES = 8, RING = STAGES - 1;
    static constexpr int TRANSPOSE_BYTES = PANEL * 64;

    // The spare stage has half for each warpgroup: three transposes, then two slabs for each warp.
    static __device__ __forceinline__ uint32_t transposes(int warp) {
        return shared_address(shared().stages[RING]) + warp / 4 * (STAGE_BYTES / 2);
    }

    static __device__ __forceinline__ uint32_t slabs(int warp) {
        return transposes(warp) + 3 * TRANSPOSE_BYTES + warp % 4 * 2 * SLAB_BYTES;
    }

    __device__ __forceinline__ SwigluGradientFp8(int warp) : RoundingSlabs(warp, slabs(warp)) {}

    // `part` 0 is the gate's, and 1 the up's.
    __device__ __forceinline__ uint32_t inbox(uint32_t panel, int part, int row) const {
        return shared_address(shared().scratch[warp]) + panel % 2 * 2048 + part * 1024 + row * 512 + threadIdx.x % WARP * 16;
    }

    // Calls `visit(address in the inbox, address in matrix, whether that exists)` for the lane's four runs of a panel.
    template <typename Visit>
    __device__ __forceinline__ void for_each_run(const Arguments& arguments, Rows<uint8_t> matrix, uint32_t panel, Visit visit) const {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const int across = panel * PANEL;
            const Spot spot = {first.row + row, first.column + across, first.rows_left - row, first.columns_left - across};
#pragma unroll
            for (int part = 0; part < 2; part++) {
                visit(inbox(panel, part, row), spot.in(matrix, part * arguments.shape.columns), spot.inside());
            }
        }
    }

    __device__ __forceinline__ void fetch(const Arguments& arguments, uint32_t panel) const {
        if (panel < B_PANELS) for_each_run(arguments, arguments.kept.rows, panel, copy_or_zero);
        cp_async_commit();
    }

    __device__ __forceinline__ void approach(const Arguments& arguments, const Tile& tile) {
        Slabs::approach(arguments, tile);
        const uint32_t lane = fresh_lane();
        const int down = warp * WARP_ROWS + lane / 4 * 2, across = lane % 4 * 16;
        first = {uint32_t(tile.row + down), uint32_t(tile.column + across), tile.rows - down, tile.columns - across};
        fetch(arguments, 0);
        fetch(arguments, 1);
    }

    __device__ __forceinline__ void store_transposes(const Arguments& arguments, const Tile& tile, uint32_t panel) const {
        const uint32_t thread = warp % 4 * WARP + fresh_lane(), chunk = thread % 4;
        const int down = warp / 4 * 64 + chunk * 16;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t column = thread / 4 + 32 * i;
            const int across = panel * PANEL + column;
            const uint32_t from = transposes(warp) + column * 64 + (chunk ^ column / 16) * 16;
#pragma unroll
            for (int part = 0; part < 3; part++) {
                const Rows<uint8_t> matrix = part < 2 ? arguments.merged.transposed : arguments.activated.transposed;
                uint8_t* to = row_of(matrix, tile.column + across + (part == 1 ? arguments.shape.columns : 0)) + (tile.row + down);
                Pack(load_shared_16(from + part * TRANSPOSE_BYTES)).store(to, matrix && down < tile.rows && across < tile.columns);
            }
        }
    }

    __device__ __forceinline__ void piece(const Arguments& arguments, const Tile& tile, uint32_t piece) {
        const uint32_t panel = piece / 2, side = piece % 2, lane = fresh_lane();
        if (side == 0) {
            cp_async_wait<1>();
            // The last panel's transposes have been read, too.
            named_barrier_sync(1 + warp / 4, 4 * WARP);
        }
        const Factors factors;
        Pack d_outs[2];
        uint2 gates[2], ups[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint32_t down = lane / 4 * 2 + row;
            d_outs[row] = load_shared_16(slabs(warp) + down * 128 + ((lane % 4 * 2 + side) ^ down % 8) * 16);
            gates[row] = load_shared_8(inbox(panel, 0, row) + side * 8);
            ups[row] = load_shared_8(inbox(panel, 1, row) + side * 8);
        }
        // [d_gate, d_up, activated][row]
        uint2 bytes[3][2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float gate[8], sigmoid[8], up[8], d_out[8], d_gate[8], d_up[8], out[8];
            unpack(gate, gates[row], factors.kept);
            sigmoids(sigmoid, gate);
            unpack(up, ups[row], factors.kept);
            unpack(d_out, d_outs[row], factors.product);
            FOR_PACK(i) {
                const float silu = gate[i] * sigmoid[i];
                d_gate[i] = d_out[i] * up[i] * fmaf(silu, 1.0f - sigmoid[i], sigmoid[i]);
                d_up[i] = d_out[i] * silu;
                out[i] = silu * up[i];
            }
            bytes[0][row] = merged.eight(d_gate, factors.merged);
            bytes[1][row] = merged.eight(d_up, factors.merged);
            bytes[2][row] = activated.eight(out, factors.activated);
#pragma unroll
            for (int part = 0; part < 2; part++) store_shared(inbox(panel, part, row) + side * 8, bytes[part][row]);
        }
        const uint32_t column = lane % 8 / 2 * 16 + side * 8 + lane / 8 * 2 + lane % 2;
        const uint32_t to = transposes(warp) + column * 64 + (warp % 4 ^ lane % 8 / 2) * 16;
#pragma unroll
        for (int part = 0; part < 3; part++) {
            const uint2 upper = bytes[part][0], lower = bytes[part][1];
            stmatrix_x4_trans(to + part * TRANSPOSE_BYTES,
                              {__byte_perm(upper.x, lower.x, 0x5140), __byte_perm(upper.x, lower.x, 0x7362),
                               __byte_perm(upper.y, lower.y, 0x5140), __byte_perm(upper.y, lower.y, 0x7362)});
        }
        if (side == 0) return;
        refill(panel);
        const bool stores = arguments.phase != SAMPLE;
        for_each_run(arguments, arguments.merged.rows, panel, [&](uint32_t from, uint8_t* to, bool inside) {
            Pack(load_shared_16(from)).store(to, inside && stores);
        });
        fetch(arguments, panel + 2);
        named_barrier_sync(1 + warp / 4, 4 * WARP);
        if (stores) store_transposes(arguments, tile, panel);
    }
};

template <typename F, typename Epilogue> __device__ __forceinline__ void scaled_product(const Arguments& arguments) {
    await_earlier_kernels_alone();
    if (threadIdx.x == 0) {
        const Scaler merged(arguments.merged.record, Epilogue::MERGED_FORMAT, arguments.phase);
        const Scaler activated(arguments.activated.record, E4M3, arguments.phase);
        if (blockIdx.x == 0) merged.publish(), activated.publish();
        float* factors = shared().factors;
        factors[0] = arguments.of_a->inverse * arguments.of_b->inverse;
        factors[1] = merged.scale;
        factors[2] = activated.scale;
        factors[3] = arguments.kept.record ? arguments.kept.record->inverse : 0.0f;
    }
    const bool overflowed = Scaler::overflowed(arguments.merged.record) || Scaler::overflowed(arguments.activated.record);
    if (arguments.phase == REPAIR && !overflowed) return;
    product<F, PhaseRows<F, Epilogue::PAIRED ? 128 : 256>, Epilogue>(arguments);
}

#define FP8_KERNEL(name, ...)                                                                  \
    extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(PRODUCT_THREADS, 1) \
        name(const __grid_constant__ Arguments arguments) {                                    \
        scaled_product<__VA_ARGS__>(arguments);                                                \
    }                                                                                          \
    STARTS_EARLY(name)

FP8_KERNEL(product_fp8_swiglu, Form<__nv_fp8_e4m3, false, false, false, 2>, SwigluFp8)
FP8_KERNEL(product_fp8_swiglu_gradient, Form<__nv_fp8_e5m2, false, false, false, 2, SwigluGradientFp8::RING>, SwigluGradientFp8)
