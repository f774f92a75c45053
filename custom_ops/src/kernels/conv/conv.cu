// The causal conv with its SiLU and L2 norms. A block is one warp: it takes 32 packs of channels down a run of tokens,
// with the taps and the last rows in registers.
#include "mma.cuh"
#include "packs.cuh"

constexpr float UNIT_EPS = 1e-6f;

template <typename T>
struct Arguments {
    Rows<T> x, out, d_out;  // in the backward pass, `out` is dx
    const float* taps;      // [channels, width]
    float* tap_partials;    // [runs, channels, width], or null
    const uint32_t* positions;
    int tokens, channels, width, silu, run;
    int unit_heads, head_dim, head_lanes;  // a unit head takes head_lanes lanes, a power of two
};

// This thread's channels.
struct Channels {
    int first, count;
    bool unit;

    template <typename T>
    __device__ Channels(const Arguments<T>& a) {
        int lane = blockIdx.x * WARP + threadIdx.x, unit_lanes = a.unit_heads * a.head_lanes;
        int in_head = lane % a.head_lanes * PACK;
        unit = lane < unit_lanes;
        first = unit ? lane / a.head_lanes * a.head_dim + in_head : a.unit_heads * a.head_dim + (lane - unit_lanes) * PACK;
        count = unit ? a.head_dim - in_head : a.channels - first;
    }
};

template <bool ON>
struct Flag {
    static constexpr bool on = ON;
};

#define FOR_LAGS(lag) _Pragma("unroll") for (int lag = 0; lag < WIDTH; ++lag)
#define FOR_ROWS(r) _Pragma("unroll") for (int r = 0; r < ROWS; ++r)

// A thread's packs of a matrix, ROWS rows at a time, and zeros from `end` on. With FAST they are copied to shared memory
// some turns ahead, since the conv has no registers left for loads in flight. A thread reads only its own copies.
template <bool FAST, int ROWS, int AHEAD, typename T>
struct Reader {
    struct Ring {
        uint4 packs[AHEAD + 1][ROWS][WARP];
    };

    Ring& ring;
    // At the next row to fetch.
    const T* source;
    int64_t stride;
    int count, rows_left;

    __device__ Reader(Ring& ring, Rows<T> matrix, Channels own, int first, int end)
        : ring(ring), source(matrix[first] + own.first), stride(matrix.stride), count(own.count), rows_left(own.count > 0 ? end - first : 0) {}

    __device__ void fetch(int slot) {
        if constexpr (FAST) FOR_ROWS(r) cp_async_16(shared_address(&ring.packs[slot][r][threadIdx.x]), source + r * stride, r < rows_left);
        source += ROWS * stride, rows_left -= ROWS;
    }

    // Row r of the turn in `slot`, after which AHEAD more have been fetched.
    __device__ Pack<T> read(int slot, int r) const {
        if constexpr (FAST) {
            uint4 bits = ring.packs[slot][r][threadIdx.x];
            return {{bits.x, bits.y, bits.z, bits.w}};
        } else {
            int row = r - (AHEAD + 1) * ROWS;
            return load<false>(source + row * stride, row < rows_left ? count : 0);
        }
    }
};

// For up to WIDTH taps, in turns of ROWS rows.
template <int WIDTH, int ROWS, int AHEAD>
struct Conv {
    // Both by lag: entry 0 belongs to the current token.
    Floats taps[WIDTH], x[WIDTH];

    template <bool FAST, typename T>
    __device__ void start(const Arguments<T>& a, Channels own, int token) {
        FOR_LAGS(lag) {
            const float* first_tap = a.taps + int64_t(own.first) * a.width + a.width - 1 - lag;
            FOR_PACK(i) taps[lag][i] = i < own.count && lag < a.width ? first_tap[i * a.width] : 0.0f;
            auto earlier = load<FAST>(a.x[token - 1 - lag] + own.first, lag + 1 < WIDTH && lag < token ? own.count : 0);
            FOR_PACK(i) x[lag][i] = earlier[i];
        }
    }

    // Moves on one token, which may look `reach` tokens back.
    template <typename T>
    __device__ Floats step(const Pack<T>& next, int reach) {
#pragma unroll
        for (int lag = WIDTH - 1; lag > 0; --lag) x[lag] = x[lag - 1];
        Floats y;
        FOR_PACK(i) x[0][i] = next[i], y[i] = taps[0][i] * next[i];
        FOR_LAGS(lag) if (lag > 0 && lag <= reach) FOR_PACK(i) y[i] += taps[lag][i] * x[lag][i];
        return y;
    }

    // Calls work(token, slot, reach, steady, unit) for each turn from `first` up to `last`, with its rows in that slot of
    // the `readers`. `reach(r)` is how far row r may look back, and is -1 from `end` on.
    //
    // The last two are compile-time flags. A turn is *steady* in the usual case: all taps reach, SiLU is on, and it lies
    // in [inner_first, inner_end). Then no test is left in the code, and the rows' arithmetic interleaves.
    template <bool FAST, typename T, typename Work, typename... Readers>
    static __device__ __forceinline__ void walk(const Arguments<T>& a, Channels own, int first, int last, int end, int inner_first,
                                                int inner_end, Work work, Readers&... readers) {
        auto position_in = [&](int token) { return token + threadIdx.x % ROWS < end ? int(a.positions[token + threadIdx.x % ROWS]) : -1; };
        auto fetch = [&](int slot) { (readers.fetch(slot), ...), cp_async_commit(); };
        bool any_unit = __any_sync(ALL_LANES, own.unit), may_be_steady = FAST && a.silu && a.width == WIDTH && ROWS > 1;
#pragma unroll
        for (int slot = 0; slot < AHEAD; ++slot) fetch(slot);
        int next_position = position_in(first);
        for (int token = first, slot = 0, free = AHEAD; token < last; token += ROWS, free = slot, slot = slot == AHEAD ? 0 : slot + 1) {
            int position = next_position;
            bool steady = __all_sync(ALL_LANES, position >= WIDTH - 1) && may_be_steady && token >= inner_first && token + ROWS <= inner_end;
            next_position = position_in(token + ROWS);
            fetch(free);
            cp_async_wait<AHEAD>();
            auto all_taps = [](int) { return WIDTH; };
            if (!steady) {
                work(token, slot, [&](int r) { return min(__shfl_sync(ALL_LANES, position, r), a.width - 1); }, Flag<false>{}, Flag<true>{});
            } else if (any_unit) {
                work(token, slot, all_taps, Flag<true>{}, Flag<true>{});
            } else {
                work(token, slot, all_taps, Flag<true>{}, Flag<false>{});
            }
        }
        cp_async_wait<0>();
    }

    template <bool FAST, typename T>
    static __device__ void forward(const Arguments<T>& a) {
        using Rows = Reader<FAST, ROWS, AHEAD, T>;
        __shared__ typename Rows::Ring ring;
        Channels own(a);
        int first = blockIdx.y * a.run, end = min(first + a.run, a.tokens);
        Rows x(ring, a.x, own, first, end);
        Conv conv;
        conv.template start<FAST>(a, own, first);
        auto work = [&](int token, int slot, auto reach, auto steady, auto unit) {
            T* out = a.out[token] + own.first;
            FOR_ROWS(r) {
                Floats y = conv.step(x.read(slot, r), reach(r));
                if (steady.on || a.silu) FOR_PACK(i) y[i] *= sigmoid(y[i]);
                if (unit.on) {
                    float squares = 0;
                    FOR_PACK(i) squares += y[i] * y[i];
                    squares = group_sum(squares, a.head_lanes);
                    float factor = own.unit ? rsqrtf(squares + UNIT_EPS) : 1.0f;
                    FOR_PACK(i) y[i] *= factor;
                }
                store<FAST>(out + r * a.out.stride, steady.on || token + r < end ? own.count : 0, y);
            }
        };
        walk<FAST>(a, own, first, end, end, first, end, work, x);
    }

    // From the gradient of the output back to that of the convolution `y`.
    template <typename T>
    static __device__ Floats d_convolved(const Arguments<T>& a, Channels own, bool silu, bool unit, Floats y, const Pack<T>& d_out) {
        Floats slope, dy;
        FOR_PACK(i) slope[i] = 1.0f, dy[i] = d_out[i];
        if (silu) {
            FOR_PACK(i) {
                float s = sigmoid(y[i]);
                y[i] *= s;
                slope[i] = fmaf(y[i], 1.0f - s, s);
            }
        }
        if (unit) {
            float squares = 0, along = 0;
            FOR_PACK(i) squares += y[i] * y[i], along += y[i] * dy[i];
            squares = group_sum(squares, a.head_lanes), along = group_sum(along, a.head_lanes);
            float factor = own.unit ? rsqrtf(squares + UNIT_EPS) : 1.0f;
            along = own.unit ? along * factor * factor * factor : 0.0f;
            FOR_PACK(i) dy[i] = factor * dy[i] - along * y[i];
        }
        FOR_PACK(i) dy[i] *= slope[i];
        return dy;
    }

    // A row of dx is whole WIDTH - 1 tokens after its own, so a run goes that far into the next one.
    template <bool FAST, typename T>
    static __device__ void backward(const Arguments<T>& a) {
        using Rows = Reader<FAST, ROWS, AHEAD, T>;
        __shared__ typename Rows::Ring rings[2];
        Channels own(a);
        int first = blockIdx.y * a.run, end = min(first + a.run, a.tokens);
        int last_step = end + WIDTH - 1, readable = min(last_step, a.tokens);
        Rows x(rings[0], a.x, own, first, readable), d_out(rings[1], a.d_out, own, first, readable);
        Conv conv;
        conv.template start<FAST>(a, own, first);
        Floats d_taps[WIDTH] = {}, dx[WIDTH] = {};
        auto work = [&](int token, int slot, auto reach_of, auto steady, auto unit) {
            T* out = a.out[token - (WIDTH - 1)] + own.first;
            FOR_ROWS(r) {
                int reach = reach_of(r), whole = token + r - (WIDTH - 1);
                bool is_own = steady.on || token + r < end, is_due = steady.on || (whole >= first && whole < end);
                Floats y = conv.step(x.read(slot, r), reach);
                Floats dy = d_convolved(a, own, steady.on || a.silu, unit.on, y, d_out.read(slot, r));
#pragma unroll
                for (int lag = WIDTH - 1; lag > 0; --lag) dx[lag] = dx[lag - 1];
                dx[0] = {};
                FOR_LAGS(lag) {
                    if (lag <= reach) FOR_PACK(i) dx[lag][i] += conv.taps[lag][i] * dy[i];
                    if (lag <= reach && is_own) FOR_PACK(i) d_taps[lag][i] += conv.x[lag][i] * dy[i];
                }
                store<FAST>(out + r * a.out.stride, is_due ? own.count : 0, dx[WIDTH - 1]);
            }
        };
        walk<FAST>(a, own, first, last_step, readable, first + WIDTH - 1, end, work, x, d_out);
        if (!a.tap_partials) return;
        float* partials = a.tap_partials + (int64_t(blockIdx.y) * a.channels + own.first) * a.width;
        FOR_LAGS(lag) FOR_PACK(i) {
            if (i < own.count && lag < a.width) partials[i * a.width + a.width - 1 - lag] = d_taps[lag][i];
        }
    }
};

using ShortConv = Conv<4, 4, 1>;
using LongConv = Conv<16, 1, 4>;

PACKED_KERNEL(conv_forward, Arguments, (WARP, 16), ShortConv::forward)
PACKED_KERNEL(conv_backward, Arguments, (WARP), ShortConv::backward)
PACKED_KERNEL(long_conv_forward, Arguments, (WARP), LongConv::forward)
PACKED_KERNEL(long_conv_backward, Arguments, (WARP), LongConv::backward)
