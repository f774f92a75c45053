// Gradient norms and AdamW. A block takes a *tile*: a stretch of one parameter in the flat buffers.
#include "../clip.cuh"
#include "packs.cuh"

struct Tile {
    int64_t start;
    int length, decays;
    float rate_factor;
    int is_overwritten;
};

struct Squares {
    const Tile* tiles;
    const uint32_t* first_tiles;  // for each segment, and then the number of tiles
    const float* gradients;
    float *of_tile, *of_segment;
};

extern "C" __global__ void __launch_bounds__(BLOCK) tile_squares(Squares a) {
    Tile tile = a.tiles[blockIdx.x];
    const float* gradients = a.gradients + tile.start;
    float sum[1] = {};
#pragma unroll 16
    for (int i = threadIdx.x; i < tile.length; i += BLOCK) sum[0] += gradients[i] * gradients[i];
    Groups{1, 1, 1, BLOCK}.sum(sum);
    if (threadIdx.x == 0) a.of_tile[blockIdx.x] = sum[0];
}

extern "C" __global__ void __launch_bounds__(BLOCK) segment_squares(Squares a) {
    float sum[1] = {};
    for (uint32_t tile = a.first_tiles[blockIdx.x] + threadIdx.x; tile < a.first_tiles[blockIdx.x + 1]; tile += BLOCK) {
        sum[0] += a.of_tile[tile];
    }
    Groups{1, 1, 1, BLOCK}.sum(sum);
    if (threadIdx.x == 0) a.of_segment[blockIdx.x] = sum[0];
}

struct Update {
    const Tile* tiles;
    float *weights, *gradients, *first_moments, *second_moments;
    bf16* rounded_weights;  // may be null
    const float* squares;
    int segments;
    int aligned;  // whether every buffer starts on a multiple of 16 bytes
    float lr, eps, weight_decay, clip, clip_eps;
    float betas[2], rests[2], inverse_corrections[2];  // beta, 1 - beta and 1 / (1 - beta^step)
};

// COUNT neighbouring elements, moved in one access.
template <typename T, int COUNT>
struct alignas(sizeof(T) * COUNT) Vector {
    T at[COUNT];
};

// Updates the elements from `first` up to `end`, COUNT at a time.
template <int COUNT>
__device__ void update(const Update& a, const Tile& tile, float norm, int64_t first, int64_t end) {
    using Floats = Vector<float, COUNT>;
    auto at = [](float* buffer, int64_t i) -> Floats& { return *reinterpret_cast<Floats*>(buffer + i); };
    float clipping = clip_factor(norm, a.clip, a.clip_eps);
    float lr = a.lr * tile.rate_factor, decay = tile.decays ? lr * a.weight_decay : 0.0f;
    for (int64_t i = first + threadIdx.x * COUNT; i < end; i += BLOCK * COUNT) {
        Floats w = at(a.weights, i), g = at(a.gradients, i), m = at(a.first_moments, i), v = at(a.second_moments, i);
        Vector<bf16, COUNT> rounded;
#pragma unroll
        for (int n = 0; n < COUNT; ++n) {
            float gradient = clipping * g.at[n];
            m.at[n] = a.betas[0] * m.at[n] + a.rests[0] * gradient;
            v.at[n] = a.betas[1] * v.at[n] + a.rests[1] * gradient * gradient;
            float size = sqrtf(v.at[n] * a.inverse_corrections[1]) + a.eps;
            w.at[n] -= decay * w.at[n] + lr * __fdividef(m.at[n] * a.inverse_corrections[0], size);
            rounded.at[n] = bf16(w.at[n]);
        }
        at(a.weights, i) = w, at(a.first_moments, i) = m, at(a.second_moments, i) = v;
        if (!tile.is_overwritten) at(a.gradients, i) = {};
        if (a.rounded_weights) *reinterpret_cast<decltype(rounded)*>(a.rounded_weights + i) = rounded;
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK) adamw(Update a) {
    float squares[1] = {};
    for (int segment = threadIdx.x; segment < a.segments; segment += BLOCK) squares[0] += a.squares[segment];
    Groups{1, 1, 1, BLOCK}.sum(squares);
    float norm = sqrtf(squares[0]);
    Tile tile = a.tiles[blockIdx.x];
    if (!isfinite(norm)) {
        for (int i = threadIdx.x; i < tile.length; i += BLOCK) a.gradients[tile.start + i] = 0;
        return;
    }
    int64_t vectors_end = tile.start + (a.aligned && tile.start % 4 == 0 ? tile.length / 4 * 4 : 0);
    update<4>(a, tile, norm, tile.start, vectors_end);
    update<1>(a, tile, norm, vectors_end, tile.start + tile.length);
}
