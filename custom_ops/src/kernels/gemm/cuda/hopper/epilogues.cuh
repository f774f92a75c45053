// The epilogues that write bf16. With P the result, rounded to bf16, and w a row's weight (1 without `row_weights`):
//
//   Store                    out = P
//   Exponential              out = 2^(P log2(e) - w), and the row's sum of that
//   Swiglu                   [gate, up] = P;  activated = w SiLU(gate) up
//   NormedSwiglu             [gate, up] = w P;  activated = SiLU(gate) up
//   WeightedSwigluGradient   d_gate = w P up SiLU'(gate);  d_up = w P SiLU(gate);  activated as above;
//                            d_weight = the row's sum of P SiLU(gate) up
//   SwigluGradient           d_gate = P activated (1 / gate + 1 - sigmoid(gate));  d_up = P SiLU(gate)
//
// The last reads `activated` in place of `up`, so that neither pass writes a third matrix. Rounding is relative, so the
// quotient loses nothing, as long as no gate is zero.
//
// SwiGLU: Shazeer, arXiv:2002.05202. Taking the weight's gradient from P: Guo et al., "SonicMoE", arXiv:2512.14080.
#pragma once

#include "slabs.cuh"

// `arguments.outputs`.
struct Outputs {
    // `Swiglu` may go without; for its gradients this is [d_gate, d_up].
    Rows<bf16> out;
    Rows<bf16> activated;
    // What a gradient reads: the gate, and `up` or `activated`.
    Rows<const bf16> gate, partner;
    const float* row_weights;
    // [rows, tiles across]: each tile's part of a row's sum, where there is one.
    Rows<float> row_sums;
    // Whether `Swiglu` writes `up` beside the gate.
    int keeps_up;
};

// Added to a gate that will be divided by. It is no bf16, so no sum is zero, and it changes no gate of over 1e-10.
constexpr float GATE_NUDGE = 1e-18f;

// In two rounds, so that the waits for the special functions overlap. Left alone, ptxas takes one value at a time.
template <int N> __device__ __forceinline__ void sigmoids(float (&out)[N], const float (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) out[i] = fast_exp2(-1.4426950409f * x[i]);
    pin_registers(out);
    hold_order();
#pragma unroll
    for (int i = 0; i < N; i++) out[i] = fast_reciprocal(1.0f + out[i]);
    pin_registers(out);
    hold_order();
}

struct Store : Slabs<4> {
    static constexpr int PIECES = UNITS;

    using Slabs::Slabs;

    template <typename Arguments> __device__ __forceinline__ void piece(const Arguments& arguments, const Tile&, uint32_t slab) {
        const Pack packs[2] = {read(slab, 0), read(slab, 1)};
        refill(slab);
#pragma unroll
        for (int pass = 0; pass < 2; pass++) {
            const Spot spot = first.of(slab, pass);
            packs[pass].store(spot.in(arguments.outputs.out), spot.inside());
        }
    }
};

// The weights of a warp's rows. Eight neighbouring lanes have the same four rows, and each of them holds one's weight.
struct RowWeights {
    float weight;

    __device__ __forceinline__ void load(const float* weights, const Spot& first) {
        const int down = threadIdx.x % 4 * 4;
        weight = weights && down < first.rows_left ? __ldg(weights + (first.row + down)) : 1.0f;
    }

    __device__ __forceinline__ float of(uint32_t slab, uint32_t pass) const {
        return __shfl_sync(ALL_LANES, weight, slab / 4 * 2 + pass, 8);
    }
};

struct Exponential : Slabs<4> {
    static constexpr int PIECES = UNITS;

    RowWeights shifts;
    // For the lane's rows of the two passes.
    float sums[2] = {};

    using Slabs::Slabs;

    template <typename Arguments> __device__ __forceinline__ void approach(const Arguments& arguments, const Tile& tile) {
        Slabs::approach(arguments, tile);
        shifts.load(arguments.outputs.row_weights, first);
    }

    template <typename Arguments> __device__ __forceinline__ void piece(const Arguments& arguments, const Tile&, uint32_t slab) {
        const Pack packs[2] = {read(slab, 0), read(slab, 1)};
        const float shift[2] = {shifts.of(slab, 0), shifts.of(slab, 1)};
        refill(slab);
#pragma unroll
        for (int pass = 0; pass < 2; pass++) {
            const Spot spot = first.of(slab, pass);
            float powers[8];
            FOR_PACK(i) powers[i] = fast_exp2(fmaf(packs[pass][i], 1.4426950409f, -shift[pass]));
            // The sum is of what is stored, so that a row's shares add up to one.
            const Pack out(powers);
            out.store(spot.in(arguments.outputs.out), spot.inside());
            const float own = ((out[0] + out[1]) + (out[2] + out[3])) + ((out[4] + out[5]) + (out[6] + out[7]));
            if (spot.inside()) sums[pass] += own;
            if (slab % 4 == 3) {
                const float sum = lane_sum(sums[pass], 8);
                if (spot.rows_left > 0 && threadIdx.x % 8 == 0) arguments.outputs.row_sums[spot.row][first.column / TILE_COLUMNS] = sum;
                sums[pass] = 0.0f;
            }
        }
    }
};

// A piece is a slab of the gate and its partner.
template <bool NORMED> struct SwigluOf : Slabs<2, 2> {
    static constexpr int PIECES = UNITS;

    RowWeights weights;

    using Slabs::Slabs;

    template <typename Arguments> __device__ __forceinline__ void approach(const Arguments& arguments, const Tile& tile) {
        Slabs::approach(arguments, tile);
        weights.load(arguments.outputs.row_weights, first);
    }

    template <typename Arguments> __device__ __forceinline__ void piece(const Arguments& arguments, const Tile&, uint32_t unit) {
        const Outputs& outputs = arguments.outputs;
        Pack gates[2] = {read(unit, 0), read(unit, 1)};
        const Pack ups[2] = {read(unit, 0, 1), read(unit, 1, 1)};
        const float weight[2] = {weights.of(slab_of(unit), 0), weights.of(slab_of(unit), 1)};
        refill(unit);
#pragma unroll
        for (int pass = 0; pass < 2; pass++) {
            const Spot spot = first.of(slab_of(unit), pass);
            float gate[8], out[8];
            if (NORMED) {
                FOR_PACK(i) gate[i] = gates[pass][i] * weight[pass];
                gates[pass] = Pack(gate);
            }
            gates[pass].store(spot.in(outputs.out), spot.inside() && outputs.out);
            if (!NORMED) ups[pass].store(spot.in(outputs.out, arguments.shape.columns), spot.inside() && outputs.keeps_up);
            FOR_PACK(i) gate[i] = gates[pass][i] + (outputs.keeps_up ? 0.0f : GATE_NUDGE);
            sigmoids(out, gate);
            FOR_PACK(i) out[i] = gate[i] * out[i] * ups[pass][i] * weight[pass];
            Pack(out).store(spot.in(outputs.activated), spot.inside());
        }
    }
};

using Swiglu = SwigluOf<false>;
// It never keeps `up`.
using NormedSwiglu = SwigluOf<true>;

// What the two gradients share. A piece is one pass over a slab. Its gate and their partner are copied to the rest of the
// scratch memory three pieces ahead.
struct KeptValues : Slabs<1> {
    static constexpr int PIECES = 2 * UNITS, AHEAD = 3;

    struct Packs {
        Pack gates, partners, d_outs;
    };

    using Slabs::Slabs;

    // A lane reads back only what it copied itself.
    __device__ __forceinline__ uint32_t inbox(uint32_t piece) const { return reads_at + (1 + piece % AHEAD) * SLAB_BYTES; }

    __device__ __forceinline__ void fetch(const Outputs& outputs, uint32_t piece, uint32_t target) const {
        if (piece < PIECES) {
            const Spot spot = first.of(piece / 2, piece % 2);
            copy_or_zero(target, spot.in(outputs.gate), spot.inside());
            copy_or_zero(target + 512, spot.in(outputs.partner), spot.inside());
        }
        cp_async_commit();
    }

    template <typename Arguments> __device__ __forceinline__ void approach(const Arguments& arguments, const Tile& tile) {
        Slabs::approach(arguments, tile);
#pragma unroll
        for (int piece = 0; piece < AHEAD; piece++) fetch(arguments.outputs, piece, inbox(piece));
    }

    __device__ __forceinline__ Packs next(const Outputs& outputs, uint32_t piece) const {
        cp_async_wait<AHEAD - 1>();
        const Packs packs = {load_shared_16(inbox(piece)), load_shared_16(inbox(piece) + 512), read(piece / 2, piece % 2)};
        if (piece % 2 == 1) refill(piece / 2);
        fetch(outputs, piece + AHEAD, inbox(piece));
        return packs;
    }
};

struct SwigluGradient : KeptValues {
    using KeptValues::KeptValues;

    template <typename Arguments> __device__ __forceinline__ void piece(const Arguments& arguments, const Tile&, uint32_t piece) {
        const auto [gates, activated, d_outs] = next(arguments.outputs, piece);
        float gate[8], sigmoid[8], d_gate[8], d_up[8];
        FOR_PACK(i) gate[i] = gates[i];
        sigmoids(sigmoid, gate);
        FOR_PACK(i) {
            d_gate[i] = activated[i] * (fast_reciprocal(gate[i] + GATE_NUDGE) + 1.0f - sigmoid[i]) * d_outs[i];
            d_up[i] = d_outs[i] * gate[i] * sigmoid[i];
        }
        const Spot spot = first.of(piece / 2, piece % 2);
        Pack(d_gate).store(spot.in(arguments.outputs.out), spot.inside());
        Pack(d_up).store(spot.in(arguments.outputs.out, arguments.shape.columns), spot.inside());
    }
};

struct WeightedSwigluGradient : KeptValues {
    RowWeights weights;
    // For the lane's rows of the two passes: this piece's, and the next one's.
    float dot = 0.0f, next_dot = 0.0f;

    using KeptValues::KeptValues;

    template <typename Arguments> __device__ __forceinline__ void approach(const Arguments& arguments, const Tile& tile) {
        KeptValues::approach(arguments, tile);
        weights.load(arguments.outputs.row_weights, first);
    }

    template <typename Arguments> __device__ __forceinline__ void piece(const Arguments& arguments, const Tile&, uint32_t piece) {
        const Outputs& outputs = arguments.outputs;
        const uint32_t slab = piece / 2, pass = piece % 2;
        const float weight = weights.of(slab, pass);
        const auto [gates, ups, d_outs] = next(outputs, piece);
        float gate[8], sigmoid[8], d_gate[8], d_up[8], out[8];
        FOR_PACK(i) gate[i] = gates[i];
        sigmoids(sigmoid, gate);
        FOR_PACK(i) {
            const float silu = gate[i] * sigmoid[i], product = silu * ups[i], d_out = d_outs[i] * weight;
            dot += d_outs[i] * product;
            d_gate[i] = d_out * ups[i] * fmaf(silu, 1.0f - sigmoid[i], sigmoid[i]);
            d_up[i] = d_out * silu;
            out[i] = product * weight;
        }
        const Spot spot = first.of(slab, pass);
        Pack(d_gate).store(spot.in(outputs.out), spot.inside());
        Pack(d_up).store(spot.in(outputs.out, arguments.shape.columns), spot.inside());
        Pack(out).store(spot.in(outputs.activated), spot.inside());
        if (slab % 4 == 3) {
            const float sum = lane_sum(dot, 8);
            if (spot.rows_left > 0 && threadIdx.x % 8 == 0) outputs.row_sums[spot.row][first.column / TILE_COLUMNS] = sum;
            dot = 0.0f;
        }
        const float other = next_dot;
        next_dot = dot;
        dot = other;
    }
};
