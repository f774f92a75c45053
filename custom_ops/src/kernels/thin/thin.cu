// The thin products in bf16, each for all the spans of a projection in one launch. Sums are added in a fixed order.
//
// A small step's kernels take a few microseconds, of which the first read of an adapter would be a large part. So each
// finds its work and prefetches that while the kernel before it still runs.
#include "fragments.cuh"

// cuda.rs repeats these.
constexpr int WARPS = 8;
constexpr int NARROW_WARPS = 16;
constexpr int MAX_GRADIENTS = 16;
constexpr int STRIP = 2 * SLAB * WARPS;
// The loads of a tile or a slab that a warp starts before it waits for any.
constexpr int DEPTH = 4;

struct Arguments {
    Span spans[MAX_SPANS];
    Rows<const bf16> wide, narrow, plus;  // `plus` may be null
    Rows<bf16> out, copy;                 // as may `copy`, which `thin_narrow` writes like `out`
    // For `thin_both`: [strips, tokens, RANKS] and [ranges of tokens, strips, STRIP, RANKS].
    float *narrowed_partials, *gradient_partials;
    int span_count, tokens, columns;
    int range;  // The tokens of a block, in `thin_widen` and `thin_both`.
    int strips;
    float plus_factor;
};

// Which span a block works on, and which of its `count(span)` parts.
struct Part {
    int span = 0, index;

    template <typename Spans, typename Count>
    __device__ Part(const Spans& a, int number, Count count) : index(number) {
        for (; span + 1 < a.span_count && index >= count(a.spans[span]); ++span) index -= count(a.spans[span]);
    }
};

template <bool BY_RANK>
__device__ void add_span(float (&sums)[2][4], const Arguments& a, const Span& span, int token, int rank) {
    float own[2][4] = {};
    for (int first = span.first_column() + threadIdx.x / WARP * SLAB; first < span.end; first += DEPTH * NARROW_WARPS * SLAB) {
        Blocks wide[DEPTH], matrix[DEPTH];
        UNROLLED(s, DEPTH) {
            int column = first + s * NARROW_WARPS * SLAB;
            wide[s] = load_wide(a.wide, token, a.tokens, column, span.end);
            matrix[s] = span.load<BY_RANK>(rank, column);
        }
        UNROLLED(s, DEPTH) add_narrowed(own, wide[s], BY_RANK ? matrix[s] : matrix[s].transposed());
    }
    UNROLLED(h, 2) UNROLLED(i, 4) sums[h][i] += span.scale * own[h][i];
}

// The grid is (tiles of tokens, chunks of ranks). The warps take turns at the slabs.
extern "C" __global__ void __launch_bounds__(NARROW_WARPS * WARP, 1) thin_narrow(const __grid_constant__ Arguments a) {
    Part part(a, blockIdx.y, [](const Span& span) { return span.is_first ? span.chunks() : 0; });
    const Span& first = a.spans[part.span];
    int token = blockIdx.x * TOKENS, rank = part.index * RANKS;
    int own_slab = blockIdx.x * NARROW_WARPS + threadIdx.x / WARP;
    first.prefetch(first.matrix, rank, first.first_column() + own_slab * SLAB);
    await_earlier_kernels();
    float sums[2][4] = {};
    for (int index = part.span; index < a.span_count; ++index) {
        const Span& span = a.spans[index];
        if (span.first_rank != first.first_rank) continue;
        span.by_rank ? add_span<true>(sums, a, span, token, rank) : add_span<false>(sums, a, span, token, rank);
    }
    __shared__ float4 of_warp[NARROW_WARPS][TOKENS * RANKS / 4];
    UNROLLED(i, 2) {
        of_warp[threadIdx.x / WARP][i * WARP + threadIdx.x % WARP] = {sums[0][2 * i], sums[0][2 * i + 1], sums[1][2 * i], sums[1][2 * i + 1]};
    }
    __syncthreads();
    token += threadIdx.x / RANKS, rank += threadIdx.x % RANKS;
    if (threadIdx.x >= TOKENS * RANKS || token >= a.tokens || rank >= first.ranks) return;
    float total = 0;
    UNROLLED(warp, NARROW_WARPS) total += reinterpret_cast<const float*>(of_warp[warp])[threadIdx.x];
    a.out[token][first.first_rank + rank] = bf16(total);
    if (a.copy) a.copy[token][first.first_rank + rank] = bf16(total);
}

// The grid is (ranges of tokens, sets of slabs). A warp takes a slab, two tiles of tokens at a time.
extern "C" __global__ void __launch_bounds__(WARPS * WARP, 2) thin_widen(const __grid_constant__ Arguments a) {
    constexpr int TILES = 2;
    int column = (blockIdx.y * WARPS + threadIdx.x / WARP) * SLAB;
    for (int index = 0; index < a.span_count; ++index) a.spans[index].prefetch(a.spans[index].matrix, blockIdx.x * RANKS, column);
    await_earlier_kernels();
    if (column >= a.columns) return;
    int end = min(a.tokens, int(blockIdx.x + 1) * a.range);
    for (int token = blockIdx.x * a.range; token < end; token += TILES * TOKENS) {
        Blocks plus[TILES];
        if (a.plus) UNROLLED(n, TILES) plus[n] = load_wide(a.plus, token + n * TOKENS, end, column, a.columns);
        float sums[TILES][4][4] = {};
        for (int index = 0; index < a.span_count; ++index) {
            const Span& span = a.spans[index];
            if (span.end <= column || span.begin >= column + SLAB) continue;
            float own[TILES][4][4] = {};
#pragma unroll 2
            for (int rank = 0; rank < span.ranks; rank += RANKS) {
                Narrow narrow[TILES];
                UNROLLED(n, TILES) narrow[n] = Narrow(a.narrow, token + n * TOKENS, end, span, rank);
                Blocks matrix = span.by_rank ? span.load<true>(rank, column).transposed() : span.load<false>(rank, column);
                UNROLLED(n, TILES) UNROLLED(j, 4) mma_bf16(own[n][j], narrow[n].at, matrix.at[0][j], matrix.at[1][j]);
            }
            UNROLLED(n, TILES) UNROLLED(j, 4) UNROLLED(i, 4) sums[n][j][i] += span.scale * own[n][j][i];
        }
        UNROLLED(n, TILES) UNROLLED(i, 2) {
            uint32_t pairs[4];
            UNROLLED(j, 4) {
                uint32_t added = plus[n].at[i][j];
                pairs[j] = pack_bf16(sums[n][j][2 * i] + a.plus_factor * low_bf16(added),
                                     sums[n][j][2 * i + 1] + a.plus_factor * high_bf16(added));
            }
            int row = token + n * TOKENS + lane_g() + 8 * i, own = column + 8 * lane_t();
            if (row < end && own < a.columns) *reinterpret_cast<uint4*>(a.out[row] + own) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }
}

// The spans may be of several projections, so each has its own two sides.
struct Gradients {
    Span spans[MAX_GRADIENTS];
    Rows<const bf16> wide[MAX_GRADIENTS], narrow[MAX_GRADIENTS];
    int span_count, tokens;
};

// A block takes one slab and one chunk of ranks. The warps take turns at the tiles of tokens.
extern "C" __global__ void __launch_bounds__(WARPS * WARP, 3) thin_gradients(const __grid_constant__ Gradients a) {
    Part part(a, blockIdx.x, [](const Span& span) { return span.strips(SLAB) * span.chunks(); });
    const Span& span = a.spans[part.span];
    int column = span.first_column() + part.index / span.chunks() * SLAB, rank = part.index % span.chunks() * RANKS;
    int warp = threadIdx.x / WARP;
    if (warp == 0) span.prefetch(span.gradient, rank, column);
    await_earlier_kernels();
    float sums[4][4] = {};
    for (int first = warp * TOKENS; first < a.tokens; first += DEPTH * WARPS * TOKENS) {
        Blocks wide[DEPTH];
        Narrow narrow[DEPTH];
        UNROLLED(n, DEPTH) {
            int token = first + n * WARPS * TOKENS;
            wide[n] = load_wide(a.wide[part.span], token, a.tokens, column, span.end);
            narrow[n] = Narrow(a.narrow[part.span], token, a.tokens, span, rank);
        }
        UNROLLED(n, DEPTH) add_outer(sums, narrow[n], wide[n]);
    }
    __shared__ float of_warp[WARPS][RANKS][SLAB + 1];
    UNROLLED(j, 4) UNROLLED(i, 4) of_warp[warp][dealt<2>(i / 2, lane_g())][8 * lane_t() + 2 * j + i % 2] = sums[j][i];
    __syncthreads();
    UNROLLED(turn, RANKS * SLAB / (WARPS * WARP)) {
        int index = turn * WARPS * WARP + threadIdx.x;
        int own_rank = span.by_rank ? index / SLAB : index % RANKS, own = span.by_rank ? index % SLAB : index / RANKS;
        float total = 0;
        UNROLLED(from, WARPS) total += of_warp[from][own_rank][own];
        span.add_to_gradient(rank + own_rank, column + own, total);
    }
}

// A strip is STRIP columns of a span, and one chunk of its ranks.
__device__ int strips_of(const Span& span) { return span.strips(STRIP) * span.chunks(); }

// Both sums from one read of a wide matrix that is too large for the cache, for spans that are stored by column. The grid
// is (strips, ranges of tokens), and a warp takes two slabs. `thin_finish` adds up the blocks' parts.
extern "C" __global__ void __launch_bounds__(WARPS * WARP, 2) thin_both(const __grid_constant__ Arguments a) {
    constexpr int TILES = 2;
    await_earlier_kernels();
    Part part(a, blockIdx.x, strips_of);
    const Span& span = a.spans[part.span];
    int warp = threadIdx.x / WARP, rank = part.index % span.chunks() * RANKS;
    int column = span.first_column() + part.index / span.chunks() * STRIP + warp * 2 * SLAB;
    int begin = blockIdx.y * a.range, end = min(a.tokens, begin + a.range);

    Blocks matrix[2], wide[TILES][2];
    Narrow narrow[TILES];
    auto load = [&](int token) {
        UNROLLED(n, TILES) {
            UNROLLED(s, 2) wide[n][s] = load_wide(a.wide, token + n * TOKENS, end, column + s * SLAB, span.end);
            narrow[n] = Narrow(a.narrow, token + n * TOKENS, end, span, rank);
        }
    };
    load(begin);
    UNROLLED(s, 2) matrix[s] = span.load<false>(rank, column + s * SLAB).transposed();
    float outer[2][4][4] = {};
    __shared__ float4 of_warp[2][WARPS][TILES * TOKENS * RANKS / 4];
    for (int token = begin, turn = 0; token < end; token += TILES * TOKENS, turn ^= 1) {
        UNROLLED(n, TILES) {
            float sums[2][4] = {};
            UNROLLED(s, 2) add_narrowed(sums, wide[n][s], matrix[s]), add_outer(outer[s], narrow[n], wide[n][s]);
            UNROLLED(i, 2) {
                of_warp[turn][warp][(2 * n + i) * WARP + threadIdx.x % WARP] = {sums[0][2 * i], sums[0][2 * i + 1], sums[1][2 * i], sums[1][2 * i + 1]};
            }
        }
        load(token + TILES * TOKENS);
        __syncthreads();
        float2 total = {};
        UNROLLED(from, WARPS) {
            float2 theirs = reinterpret_cast<const float2*>(of_warp[turn][from])[threadIdx.x];
            total.x += theirs.x, total.y += theirs.y;
        }
        float* partials = a.narrowed_partials + (int64_t(blockIdx.x) * a.tokens + token) * RANKS;
        if (token + 2 * threadIdx.x / RANKS < end) reinterpret_cast<float2*>(partials)[threadIdx.x] = total;
    }
    // As they lie in the lanes; `thin_finish` sorts that out.
    float4* partials = reinterpret_cast<float4*>(a.gradient_partials + (int64_t(blockIdx.y) * a.strips + blockIdx.x) * STRIP * RANKS);
    UNROLLED(s, 2) UNROLLED(j, 4) {
        partials[((2 * warp + s) * 4 + j) * WARP + threadIdx.x % WARP] = {outer[s][j][0], outer[s][j][1], outer[s][j][2], outer[s][j][3]};
    }
}

// A thread for each sum: first those of the gradients, and then those of `out`, whose width is `columns`.
extern "C" __global__ void __launch_bounds__(WARPS * WARP) thin_finish(const __grid_constant__ Arguments a) {
    await_earlier_kernels();
    int64_t index = int64_t(blockIdx.x) * WARPS * WARP + threadIdx.x, of_gradients = int64_t(a.strips) * STRIP * RANKS;
    float total = 0;
    if (index < of_gradients) {
        Part part(a, index / (STRIP * RANKS), strips_of);
        const Span& span = a.spans[part.span];
        if (!span.gradient) return;
#pragma unroll 8
        for (int range = 0; range < (a.tokens + a.range - 1) / a.range; ++range) total += a.gradient_partials[range * of_gradients + index];
        int own = index % (STRIP * RANKS), i = own % 4, lane = own / 4 % WARP, j = own / (4 * WARP) % 4, slab = own / (16 * WARP);
        int column = span.first_column() + part.index / span.chunks() * STRIP + slab * SLAB + lane % 4 * 8 + 2 * j + i % 2;
        span.add_to_gradient(part.index % span.chunks() * RANKS + dealt<2>(i / 2, lane / 4), column, total);
        return;
    }
    int64_t token = (index - of_gradients) / a.columns;
    int column = (index - of_gradients) % a.columns, first_strip = 0;
    if (token >= a.tokens) return;
    for (int number = 0; number < a.span_count; first_strip += strips_of(a.spans[number++])) {
        const Span& span = a.spans[number];
        int rank = column - span.first_rank;
        if (rank < 0 || rank >= span.ranks) continue;
        float own = 0;
#pragma unroll 4
        for (int strip = rank / RANKS; strip < strips_of(span); strip += span.chunks()) {
            own += a.narrowed_partials[(int64_t(first_strip + strip) * a.tokens + token) * RANKS + rank % RANKS];
        }
        total += span.scale * own;
    }
    a.out[token][column] = bf16(total);
}

STARTS_EARLY(thin_narrow)
STARTS_EARLY(thin_widen)
STARTS_EARLY(thin_gradients)
STARTS_EARLY(thin_both)
STARTS_EARLY(thin_finish)
