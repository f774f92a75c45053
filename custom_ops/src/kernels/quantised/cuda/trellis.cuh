// One block of the trellis format. trellis.rs describes it, and has the same constants.
#pragma once

#include "common.cuh"

namespace trellis {

constexpr int LENGTH = 64;
constexpr int LEVELS = 40;
constexpr int CANDIDATES = 4;
constexpr float SLOPE = 12.5f;
constexpr float BEND = 0.2875f;
constexpr float MIDDLE = 19.5f;
constexpr int SCALE_SHIFT = 20;
constexpr int SCALE_BIAS = (127 - 23) << 3;
constexpr int INVALID_CODE = 255;

__device__ float scale_of(int code) {
    return __int_as_float(code == 0 ? 0 : code == INVALID_CODE ? 0x7fc00000 : (code + SCALE_BIAS) << SCALE_SHIFT);
}

// For the last three path bits, the newest lowest.
__device__ constexpr int subset_of(int history) { return 2 * ((history ^ history >> 2) & 1) + (history >> 1 & 1); }

// Where y lies among the levels.
__device__ float index_of(float y) {
    float root = __fsqrt_rn(__fadd_rn(__fmul_rn(__fmul_rn(y, y), BEND), 1.0f));
    return __fadd_rn(__fdiv_rn(__fmul_rn(y, SLOPE), root), MIDDLE);
}

__device__ int digit_of(float index, int subset) {
    return __float2int_rn(fminf(fmaxf(__fsub_rn(index, subset) * 0.25f, 0.0f), 9.0f));
}

// Multiplies by the Hadamard matrix of N, whose entries are 1 and -1.
template <int N>
__device__ void butterflies(float (&values)[N]) {
#pragma unroll
    for (int gap = 1; gap < N; gap *= 2) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (i & gap) continue;
            float sum = values[i] + values[i + gap];
            values[i + gap] = values[i] - values[i + gap];
            values[i] = sum;
        }
    }
}

struct Survivor {
    float cost;
    uint64_t path;
};

__device__ Survivor cheaper(Survivor first, Survivor second) { return second.cost < first.cost ? second : first; }

__device__ Survivor search(const float (&y)[LENGTH], float inverse, const float* levels) {
    const float NEVER = __int_as_float(0x7f800000);
    Survivor states[4] = {{0.0f, 0}, {NEVER, 0}, {NEVER, 0}, {NEVER, 0}};
#pragma unroll 2
    for (int at = 0; at < LENGTH; ++at) {
        float scaled = __fmul_rn(y[at], inverse);
        float index = index_of(scaled);
        float errors[4];
#pragma unroll
        for (int subset = 0; subset < 4; ++subset) {
            float error = __fsub_rn(scaled, levels[4 * digit_of(index, subset) + subset]);
            errors[subset] = __fmul_rn(error, error);
        }
        Survivor old[4] = {states[0], states[1], states[2], states[3]};
        auto extend = [&](int history) {
            return Survivor{__fadd_rn(old[history >> 1].cost, errors[subset_of(history)]), old[history >> 1].path};
        };
#pragma unroll
        for (int state = 0; state < 4; ++state) {
            states[state] = cheaper(extend(state), extend(state + 4));
            states[state].path |= uint64_t(state & 1) << at;
        }
    }
    return cheaper(cheaper(states[0], states[1]), cheaper(states[2], states[3]));
}

// One thread's work.
__device__ void quantise(float (&y)[LENGTH], const float* levels, uint32_t* block) {
    butterflies(y);
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) {
        y[i] *= 0.125f;
        squares = __fadd_rn(squares, __fmul_rn(y[i], y[i]));
    }
    int below = int(__float_as_uint(__fsqrt_rn(squares / LENGTH)) >> SCALE_SHIFT) - SCALE_BIAS;
    if (below < 2 || below >= 253) {
        for (int word = 0; word < 8; ++word) block[word] = 0;
        block[8] = below < 2 ? 0 : uint32_t(INVALID_CODE) << 24;
        return;
    }
    Survivor best = {};
    int code = 0;
#pragma unroll 1
    for (int tried = below - 1; tried < below - 1 + CANDIDATES; ++tried) {
        float scale = scale_of(tried);
        Survivor found = search(y, __frcp_rn(scale), levels);
        found.cost *= scale * scale;
        if (code == 0 || found.cost < best.cost) best = found, code = tried;
    }
    float inverse = __frcp_rn(scale_of(code));
    uint32_t last = uint32_t(code) << 24;
    int history = 0;
#pragma unroll 1
    for (int word = 0; word < 8; ++word) {
        uint32_t path = best.path >> (8 * word) & 255;
        uint32_t digits = 0;
#pragma unroll
        for (uint32_t i = 0, place = 1; i < 8; ++i, place *= 10) {
            history = (history << 1 | (path >> i & 1)) & 7;
            digits += place * digit_of(index_of(__fmul_rn(y[8 * word + i], inverse)), subset_of(history));
        }
        block[word] = digits | path << 27;
        last |= path >> 5 << (3 * word);
    }
    block[8] = last;
}

// Multiplies by the Hadamard matrix of 64. Eight neighbouring lanes hold the values, and the whole warp must call it.
__device__ void rotate(float (&values)[8]) {
    butterflies(values);
#pragma unroll
    for (int gap = 1; gap < 8; gap *= 2) {
        float sign = threadIdx.x & gap ? -1.0f : 1.0f;
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = fmaf(sign, values[i], __shfl_xor_sync(ALL_LANES, values[i], gap));
    }
}

// An `eighth` of what `rotate` turns into a block's values.
__device__ void expand(const uint32_t* block, int eighth, const float* levels, float (&values)[8]) {
    uint32_t word = block[eighth];
    uint32_t last = block[8];
    // The three path bits before this lane's, then its own.
    uint32_t tails = last << 3 >> (3 * eighth);
    uint32_t path = (tails & 7) | word >> 27 << 3 | (tails & 56) << 5;
    uint32_t high = path >> 3 ^ path >> 1;
    uint32_t low = path >> 2;
    // The subsets of the even and of the odd values, two bits each, as offsets in bytes.
    uint32_t subsets[2] = {(high & 0x55) << 3 | (low & 0x55) << 2, (high & 0xaa) << 2 | (low & 0xaa) << 1};
    // The digits over 10^8, rounded up, in 32 bits after the point. Each product with 10 brings one before it.
    uint32_t fraction = uint32_t((word & 0x7ffffff) * ((1ull << 58) / 100000000 + 1) >> 26) + 1;
#pragma unroll
    for (int i = 7; i >= 0; --i) {
        uint64_t tenfold = uint64_t(fraction) * 10;
        fraction = uint32_t(tenfold);
        uint32_t offset = 16 * uint32_t(tenfold >> 32) + (subsets[i % 2] >> (i & 6) & 12);
        values[i] = *reinterpret_cast<const float*>(reinterpret_cast<const char*>(levels) + offset);
    }
    float scale = 0.125f * scale_of(last >> 24);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= scale;
}

}  // namespace trellis
