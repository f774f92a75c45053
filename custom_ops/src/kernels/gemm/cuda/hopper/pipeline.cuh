// A persistent matrix product for Hopper, D = A B' in tiles of 128 x 256, summed in f32. docs/product-kernel.md has the
// design.
//
// One warpgroup loads stages of A and B. Two multiply, 64 rows each. When a tile ends they move its sums to spare
// registers and start the next at once; the epilogue then runs in pieces between that tile's steps, while the tensor
// cores are busy.
//
// A kernel is `product<Form, Schedule, Epilogue>(arguments)`, where `arguments.operands` is an `Operands`.
//
// A `Schedule` hands out a block's tiles:
//   static prepare(arguments)      every thread of the block calls it first
//   Schedule(arguments)            in each loading warp, which calls these with all its lanes
//   bool next(arguments, Work&)    false at the end. The blocks of a cluster must get the same B, and as many tiles
//
// An `Epilogue` lives in each multiplying warp, which calls these for each tile, in this order, with all its lanes:
//   Epilogue(warp)
//   approach(arguments, tile)           a few steps before its sums are whole, and after the last tile's pieces
//   take(arguments, tile, sums)         the tensor cores wait for this one
//   piece(arguments, tile, 0..PIECES)
//   finish(arguments)                   once, before the block ends
// If it is `PAIRED`, a tile has 128 columns, and the second half of its sums is for the rows of B `pair_offset` further on.
#pragma once

#include "early.cuh"
#include "tile.cuh"

// A transposed operand is stored with the summed axis down its rows. A gathered A takes its stored rows by a list. The
// two blocks of a cluster work on tiles with the same B, and each loads half of it for both. With a `RING` of fewer
// stages, the memory of the others is the epilogue's.
template <typename Element_, bool TRANSPOSE_A_, bool TRANSPOSE_B_, bool GATHER_, int CLUSTER_, int RING_ = STAGES>
struct Form {
    using Element = Element_;
    static constexpr bool TRANSPOSE_A = TRANSPOSE_A_, TRANSPOSE_B = TRANSPOSE_B_, GATHER = GATHER_;
    static constexpr int CLUSTER = CLUSTER_, RING = RING_;
    // Elements of the summed axis in a stage.
    static constexpr int STEP = 128 / sizeof(Element);
};

struct Operands {
    // From `TensorMap::clipped`, with one head and boxes of 64 rows.
    TensorMap a, b;
    // In place of `a`, if it is gathered: its stored row r is `source[indices[r]]`.
    Rows<const bf16> source;
    const uint32_t* indices;
    int pair_offset;
};

// A place in the ring of stages.
template <int RING> struct Cursor {
    uint32_t count = 0;

    __device__ __forceinline__ int stage() const { return count % RING; }
    __device__ __forceinline__ int phase() const { return count / RING; }
    __device__ __forceinline__ uint32_t a() const { return shared_address(shared().stages[stage()]); }
    __device__ __forceinline__ uint32_t b() const { return a() + A_PANELS * PANEL_BYTES; }
    __device__ __forceinline__ uint32_t full() const { return shared_address(&shared().full[stage()]); }
    __device__ __forceinline__ uint32_t empty() const { return shared_address(&shared().empty[stage()]); }
};

// ---- Loading ----

// The panel that lies `outer` rows or columns and `inner` summed elements into an operand, with `outers` and `inners`
// left from there on. Stored rows past those become zeros; stored columns end with the matrix.
template <bool TRANSPOSE>
__device__ __forceinline__ ClippedBox panel_box(Corner corner, int outer, int outers, int inner, int inners) {
    if (TRANSPOSE) return {corner.column + outer, 0, corner.row + inner, min(inners, PANEL)};
    return {corner.column + inner, 0, corner.row + outer, max(min(outers, PANEL), 0)};
}

template <typename F, bool PAIRED>
__device__ __forceinline__ void load_panels(const Operands& operands, const Work& work, int inner, Cursor<F::RING> at) {
    const int inners = work.tile.inners - inner;
    mbarrier_arrive_expect(at.full(), F::GATHER ? B_PANELS * PANEL_BYTES : STAGE_BYTES);
    if (!F::GATHER) {
#pragma unroll
        for (int panel = 0; panel < A_PANELS; panel++) {
            const int outer = panel * PANEL;
            const ClippedBox box = panel_box<F::TRANSPOSE_A>(work.a, outer, work.tile.rows - outer, inner, inners);
            tma_load(at.a() + panel * PANEL_BYTES, operands.a, box, at.full());
        }
    }
#pragma unroll
    for (int i = 0; i < B_PANELS / F::CLUSTER; i++) {
        const int panel = i + blockIdx.x % F::CLUSTER * (B_PANELS / F::CLUSTER);
        const int column = (PAIRED ? panel % 2 : panel) * PANEL;
        const int outer = column + (PAIRED ? panel / 2 * operands.pair_offset : 0);
        const ClippedBox box = panel_box<F::TRANSPOSE_B>(work.b, outer, work.tile.columns - column, inner, inners);
        if (F::CLUSTER == 1) {
            tma_load(at.b() + panel * PANEL_BYTES, operands.b, box, at.full());
        } else {
            tma_load_to_both(at.b() + panel * PANEL_BYTES, operands.b, box, at.full());
        }
    }
}

// TMA cannot gather, so the loading threads copy a gathered A, 16 bytes at a time. A thread takes the same piece of eight
// stored rows. Eight neighbouring lanes have the same rows, and each looks up one of them for all. A thread arrives on
// the full barrier only once its bytes are in shared memory, so the products need no fence before they read them.
template <bool TRANSPOSE> struct Gather {
    static constexpr uint32_t LANES_PER_ROW = TRANSPOSE ? 16 : 8, ROWS_APART = LOADING_THREADS / LANES_PER_ROW;

    static __device__ __forceinline__ uint32_t look_up(const Operands& operands, const Work& work, int inner) {
        const int row = threadIdx.x / LANES_PER_ROW + threadIdx.x % 8 * ROWS_APART + (TRANSPOSE ? inner : 0);
        return row < (TRANSPOSE ? work.tile.inners : work.tile.rows) ? __ldg(operands.indices + (work.a.row + row)) : 0;
    }

    template <int RING>
    static __device__ __forceinline__ void copy(const Operands& operands, const Work& work, int inner, uint32_t index,
                                                Cursor<RING> at) {
        const uint32_t row = threadIdx.x / LANES_PER_ROW, piece = threadIdx.x % LANES_PER_ROW;
        const int column = 8 * piece + (TRANSPOSE ? 0 : inner);
        const bool has_column = column < (TRANSPOSE ? work.tile.rows : work.tile.inners);
        const int rows_left = has_column ? (TRANSPOSE ? work.tile.inners - inner : work.tile.rows) - int(row) : 0;
        const Rows<const bf16> source = {operands.source.data + (work.a.column + column), operands.source.stride};
        const uint32_t target = at.a() + piece / 8 * PANEL_BYTES + row * 128 + (piece ^ row) % 8 * 16;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const bf16* from = row_of(source, __shfl_sync(ALL_LANES, index, i, 8));
            copy_or_zero(target + i * ROWS_APART * 128, from, int(i * ROWS_APART) < rows_left);
        }
        mbarrier_arrive_after_copies(at.full());
    }
};

template <typename F, typename Schedule, bool PAIRED, typename Arguments>
__device__ __forceinline__ void load_tiles(const Arguments& arguments) {
    using Rows = Gather<F::TRANSPOSE_A>;
    const Operands& operands = arguments.operands;
    Schedule schedule(arguments);
    Cursor<F::RING> at;
    Work work;
    const bool is_first_warp = !F::GATHER || __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) == 0;
    uint32_t slot = 0;
    // The full barrier of a tile's first stage also publishes its slot.
    for (; schedule.next(arguments, work); slot++) {
        if (is_first_warp && is_elected()) shared().tiles[slot % TILE_SLOTS] = work.tile;
        uint32_t index = F::GATHER ? Rows::look_up(operands, work, 0) : 0;
        for (int inner = 0; inner < work.tile.inners; inner += F::STEP, at.count++) {
            const uint32_t next = F::GATHER && F::TRANSPOSE_A ? Rows::look_up(operands, work, inner + F::STEP) : index;
            mbarrier_wait(at.empty(), at.phase() - 1);
            if (is_first_warp && is_elected()) load_panels<F, PAIRED>(operands, work, inner, at);
            __syncwarp();
            if (F::GATHER) Rows::copy(operands, work, inner, index, at);
            index = next;
        }
    }
    mbarrier_wait(at.empty(), at.phase() - 1);
    if (is_first_warp && is_elected()) {
        shared().tiles[slot % TILE_SLOTS].inners = 0;
        mbarrier_arrive(at.full());
    }
    if (F::GATHER) {
        mbarrier_arrive(at.full());
        cp_async_commit();
        cp_async_wait<0>();
    }
}

// ---- Multiplying ----

template <typename F> __device__ __forceinline__ void start_step(float (&sums)[128], Cursor<F::RING> at, int warp, bool accumulate) {
    const uint64_t a = wgmma_descriptor(at.a() + warp / 4 * PANEL_BYTES, PANEL_BYTES);
    const uint64_t b = wgmma_descriptor(at.b(), PANEL_BYTES);
    // Gathered rows were written by ordinary copies, and the products read them through another proxy.
    if (F::GATHER) fence_proxy_async();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        Multiply<typename F::Element, F::TRANSPOSE_A, F::TRANSPOSE_B>::start(
            sums, wgmma_advance(a, i * (F::TRANSPOSE_A ? 2048 : 32)), wgmma_advance(b, i * (F::TRANSPOSE_B ? 2048 : 32)),
            accumulate || i > 0);
    }
    wgmma_commit();
}

// Tells each block that loads into the stage before `at` that this warp has read it.
template <int CLUSTER, int RING> __device__ __forceinline__ void release_last(Cursor<RING> at) {
    const uint32_t barrier = Cursor<RING>{at.count - 1}.empty();
    const int lane = threadIdx.x % WARP;
    if (CLUSTER == 1 && lane == 0) mbarrier_arrive(barrier);
    if (CLUSTER > 1 && lane < CLUSTER) mbarrier_arrive_in(barrier, lane);
}

template <typename F, typename Epilogue, typename Arguments>
__device__ __forceinline__ void multiply_tiles(const Arguments& arguments, int warp) {
    constexpr int PIECES = Epilogue::PIECES;
    Epilogue epilogue(warp);
    Cursor<F::RING> at;
    float sums[128];
    for (uint32_t slot = 0;; slot++) {
        mbarrier_wait(at.full(), at.phase());
        const Tile& tile = shared().tiles[slot % TILE_SLOTS];
        const Tile& last = shared().tiles[(slot - 1) % TILE_SLOTS];
        const int steps = __shfl_sync(ALL_LANES, divide_up(tile.inners, F::STEP), 0);
        int piece = slot == 0 ? PIECES : 0;
        if (steps == 0) {
#pragma unroll 1
            for (; piece < PIECES; piece++) epilogue.piece(arguments, last, piece);
            break;
        }
        // The last tile's pieces are spread evenly over this many steps.
        const int span = max(steps - 2, 1);
        const auto multiply = [&](int step) {
            if (step > 0) mbarrier_wait(at.full(), at.phase());
            start_step<F>(sums, at, warp, step > 0);
            wgmma_wait<1>();
            if (step > 0) release_last<F::CLUSTER>(at);
            at.count++;
        };
        forget_registers(sums);
#pragma unroll 1
        for (int step = 0; step < span; step++) {
            multiply(step);
#pragma unroll 1
            for (; piece < PIECES && piece * span < (step + 1) * PIECES; piece++) epilogue.piece(arguments, last, piece);
        }
        epilogue.approach(arguments, tile);
#pragma unroll 1
        for (int step = span; step < steps; step++) multiply(step);
        wgmma_wait<0>();
        pin_registers(sums);
        release_last<F::CLUSTER>(at);
        epilogue.take(arguments, tile, sums);
    }
    epilogue.finish(arguments);
}

template <typename F, typename Schedule, typename Epilogue, typename Arguments>
__device__ __forceinline__ void product(const Arguments& arguments) {
    if (threadIdx.x < F::RING) {
        const Cursor<F::RING> at{threadIdx.x};
        mbarrier_init(at.full(), F::GATHER ? 1 + LOADING_THREADS : 1);
        mbarrier_init(at.empty(), F::CLUSTER * MULTIPLYING_WARPS);
        fence_mbarrier_init();
        fence_proxy_async();
    }
    await_earlier_kernels_alone();
    Schedule::prepare(arguments);
    F::CLUSTER > 1 ? cluster_sync() : __syncthreads();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    if (warp < LOADING_THREADS / WARP) {
        shrink_registers<40>();
        if (F::GATHER || warp == 0) load_tiles<F, Schedule, Epilogue::PAIRED>(arguments);
        // A block must outlive the other's arrivals on its barriers.
        if (F::CLUSTER > 1) cluster_sync();
    } else {
        grow_registers<232>();
        multiply_tiles<F, Epilogue>(arguments, warp - LOADING_THREADS / WARP);
        if (F::CLUSTER > 1) cluster_sync();
    }
}

// Defines a kernel; the arguments after `CLUSTER` are those of `product`. Its grid is a multiple of `CLUSTER`.
#define PRODUCT_KERNEL(name, Arguments, CLUSTER, ...)                                                \
    extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(PRODUCT_THREADS, 1) \
        name(const __grid_constant__ Arguments arguments) {                                          \
        product<__VA_ARGS__>(arguments);                                                             \
    }                                                                                                \
    STARTS_EARLY(name)
