// Muon's passes over memory, before and after the iterations. They move each matrix of a batch to and from X, which is
// [matrices, short side, long side], with both sides padded by zeros to whole tiles. A tall matrix is transposed.
#include <cuda_fp16.h>

#include "../../clip.cuh"
#include "packs.cuh"

constexpr int TILE = 64;
constexpr int MAX_STACKS = 64;
constexpr int ROWS_AT_ONCE = BLOCK / TILE;
constexpr int TURNS = TILE / ROWS_AT_ONCE;

struct Stack {
    float *weights, *gradients, *momentum;
    bf16* rounded_weights;  // may be null
    int rows, columns;
    float kept, rate;
    int is_overwritten;
};

struct Batch {
    Stack stacks[MAX_STACKS];
    void* x;
    float* tile_squares;  // [matrices, tiles]
    const float* squares;
    int segments;
    int height;  // of a stack, in matrices
    int short_tiles, long_tiles;
    float momentum, clip, clip_eps, smallest_norm;
};

__device__ float block_sum(float value) {
    float sum[1] = {value};
    Groups{1, 1, 1, BLOCK}.sum(sum);
    return sum[0];
}

__device__ float root_of_sum(const float* squares, int count) {
    float sum = 0;
    for (int i = threadIdx.x; i < count; i += BLOCK) sum += squares[i];
    return sqrtf(block_sum(sum));
}

// A block's tile. In each turn, a thread has one element of it as the parameter stores it, and one as X does.
struct Tile {
    const Stack& stack;
    bool is_tall;
    int own_row = threadIdx.x / TILE, own_column = threadIdx.x % TILE;
    int row, column;
    int64_t matrix_start, x_start, x_stride;

    __device__ Tile(const Batch& a, int tiles) : stack(a.stacks[blockIdx.x / tiles / a.height]) {
        int matrix = blockIdx.x / tiles, down = blockIdx.x % tiles / a.long_tiles, across = blockIdx.x % a.long_tiles;
        is_tall = stack.rows > stack.columns;
        row = (is_tall ? across : down) * TILE + own_row;
        column = (is_tall ? down : across) * TILE + own_column;
        matrix_start = int64_t(matrix % a.height) * stack.rows * stack.columns;
        x_stride = a.long_tiles * TILE;
        x_start = ((int64_t(matrix) * a.short_tiles + down) * TILE + own_row) * x_stride + across * TILE + own_column;
    }

    __device__ bool has(int turn) const { return row + turn * ROWS_AT_ONCE < stack.rows && column < stack.columns; }

    __device__ int64_t in_parameter(int turn) const {
        return matrix_start + int64_t(row + turn * ROWS_AT_ONCE) * stack.columns + column;
    }

    __device__ int64_t in_x(int turn) const { return x_start + turn * ROWS_AT_ONCE * x_stride; }

    // From either order of the elements to the other.
    __device__ void reorder(float (&values)[TURNS]) const {
        __shared__ float staged[TILE][TILE + 1];
        if (!is_tall) return;
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) staged[own_row + turn * ROWS_AT_ONCE][own_column] = values[turn];
        __syncthreads();
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) values[turn] = staged[own_column][own_row + turn * ROWS_AT_ONCE];
    }
};

// Advances the momentum, zeroes the gradient, and writes Nesterov's step to X and the tile's squared norm.
template <typename T>
__device__ void advance(const Batch& a) {
    Tile tile(a, a.short_tiles * a.long_tiles);
    float *gradients = tile.stack.gradients, *momentum = tile.stack.momentum;
    float steps[TURNS], moments[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        steps[turn] = tile.has(turn) ? gradients[tile.in_parameter(turn)] : 0.0f;
        moments[turn] = tile.has(turn) ? momentum[tile.in_parameter(turn)] : 0.0f;
    }
    float norm = root_of_sum(a.squares, a.segments), squares = 0;
    float share = (1 - a.momentum) * clip_factor(norm, a.clip, a.clip_eps);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        float moment = a.momentum * moments[turn] + share * steps[turn];
        steps[turn] = isfinite(norm) ? a.momentum * moment + share * steps[turn] : 0.0f;
        squares += steps[turn] * steps[turn];
        if (!tile.has(turn)) continue;
        if (!tile.stack.is_overwritten) gradients[tile.in_parameter(turn)] = 0;
        if (isfinite(norm)) momentum[tile.in_parameter(turn)] = moment;
    }
    tile.reorder(steps);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) static_cast<T*>(a.x)[tile.in_x(turn)] = T(steps[turn]);
    squares = block_sum(squares);
    if (threadIdx.x == 0) a.tile_squares[blockIdx.x] = squares;
}

// Divides each matrix of X by its norm, in place. A block takes a band of one tile's height.
template <typename From, typename To>
__device__ void normalise(const Batch& a) {
    struct alignas(16) Raw {
        From at[16 / sizeof(From)];
    };
    struct alignas(16) Normed {
        To at[16 / sizeof(From)];
    };
    constexpr int COUNT = 16 / sizeof(From);
    int tiles = a.short_tiles * a.long_tiles, packs = a.long_tiles * TILE * TILE / COUNT;
    float norm = root_of_sum(a.tile_squares + int64_t(blockIdx.x / a.short_tiles) * tiles, tiles);
    float factor = 1 / fmaxf(norm, a.smallest_norm);
    Raw* band = static_cast<Raw*>(a.x) + int64_t(blockIdx.x) * packs;
    for (int first = threadIdx.x; first < packs; first += 2 * BLOCK) {
        Raw raw[2] = {band[first], band[first + BLOCK]};
#pragma unroll
        for (int n = 0; n < 2; ++n) {
            Normed normed;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) normed.at[i] = To(float(raw[n].at[i]) * factor);
            reinterpret_cast<Normed*>(band)[first + n * BLOCK] = normed;
        }
    }
}

template <typename T>
__device__ void descend(const Batch& a) {
    Tile tile(a, a.short_tiles * a.long_tiles);
    const Stack& stack = tile.stack;
    float directions[TURNS], weights[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        directions[turn] = float(static_cast<const T*>(a.x)[tile.in_x(turn)]);
        weights[turn] = tile.has(turn) ? stack.weights[tile.in_parameter(turn)] : 0.0f;
    }
    if (!isfinite(root_of_sum(a.squares, a.segments))) return;
    tile.reorder(directions);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        if (!tile.has(turn)) continue;
        float weight = stack.kept * weights[turn] - stack.rate * directions[turn];
        stack.weights[tile.in_parameter(turn)] = weight;
        if (stack.rounded_weights) stack.rounded_weights[tile.in_parameter(turn)] = bf16(weight);
    }
}

#define MUON_KERNEL(name, ...) \
    extern "C" __global__ void __launch_bounds__(BLOCK) name(const __grid_constant__ Batch a) { __VA_ARGS__(a); }

// Before its norm is known, X needs bf16's range.
MUON_KERNEL(muon_advance_f16, advance<bf16>)
MUON_KERNEL(muon_normalise_f16, normalise<bf16, __half>)
MUON_KERNEL(muon_descend_f16, descend<__half>)
MUON_KERNEL(muon_advance_f32, advance<float>)
MUON_KERNEL(muon_normalise_f32, normalise<float, float>)
MUON_KERNEL(muon_descend_f32, descend<float>)
