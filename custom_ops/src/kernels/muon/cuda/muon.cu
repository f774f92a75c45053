// Muon's passes over memory, before and after the iterations. They move each matrix of a batch to and from X, which is
// [matrices, short side, long side], with both sides padded by zeros to whole tiles. A tall matrix is transposed.
#include <cuda_fp16.h>

#include "../../clip.cuh"
#include "packs.cuh"

constexpr int TILE = 64;
constexpr int MAX_STACKS = 64;
constexpr int QUAD = 4;
constexpr int ROWS_AT_ONCE = BLOCK * QUAD / TILE;
constexpr int TURNS = TILE / ROWS_AT_ONCE;

struct Stack {
    float *weights, *gradients, *momentum;
    bf16* rounded_weights;  // may be null
    int rows, columns;
    float kept, rate;
    int is_overwritten;
    int has_quads;  // whether every row of every buffer starts on a multiple of four elements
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

#define FOR_TURNS(turn) _Pragma("unroll") for (int turn = 0; turn < TURNS; ++turn)
#define FOR_QUAD(i) _Pragma("unroll") for (int i = 0; i < QUAD; ++i)

// Four neighbouring elements of a row, which move in one access.
template <typename T>
struct alignas(QUAD * sizeof(T)) Quad {
    T at[QUAD];

    template <typename To>
    __device__ Quad<To> as() const {
        Quad<To> other;
        FOR_QUAD(i) other.at[i] = To(float(at[i]));
        return other;
    }
};

// A block's tile. In each turn, a thread has a quad of it as the parameter stores it, and one as X does. Neighbouring
// blocks go along the parameter's rows, which have most of the bytes.
struct Tile {
    const Stack& stack;
    bool is_tall;
    int own_row = threadIdx.x / (TILE / QUAD), own_column = threadIdx.x % (TILE / QUAD) * QUAD;
    int row, column;
    int64_t matrix_start, x_start, x_stride;

    __device__ Tile(const Batch& a, int tiles) : stack(a.stacks[blockIdx.x / tiles / a.height]) {
        is_tall = stack.rows > stack.columns;
        int matrix = blockIdx.x / tiles, in_a_row = is_tall ? a.short_tiles : a.long_tiles;
        int down = blockIdx.x % tiles / in_a_row, across = blockIdx.x % in_a_row;
        row = down * TILE + own_row;
        column = across * TILE + own_column;
        matrix_start = int64_t(matrix % a.height) * stack.rows * stack.columns;
        x_stride = a.long_tiles * TILE;
        x_start = ((int64_t(matrix) * a.short_tiles + (is_tall ? across : down)) * TILE + own_row) * x_stride +
                  (is_tall ? down : across) * TILE + own_column;
    }

    // From the quad's first element to the row's end. It may be negative, or over four.
    __device__ int count(int turn) const { return row + turn * ROWS_AT_ONCE < stack.rows ? stack.columns - column : 0; }

    __device__ int64_t in_parameter(int turn) const {
        return matrix_start + int64_t(row + turn * ROWS_AT_ONCE) * stack.columns + column;
    }

    __device__ Quad<float> load(const float* buffer, int turn) const {
        const float* first = buffer + in_parameter(turn);
        Quad<float> quad{};
        if (stack.has_quads) {
            if (count(turn) > 0) quad = *reinterpret_cast<const Quad<float>*>(first);
        } else {
            FOR_QUAD(i) if (i < count(turn)) quad.at[i] = first[i];
        }
        return quad;
    }

    template <typename T>
    __device__ void store(T* buffer, int turn, const Quad<T>& quad) const {
        T* first = buffer + in_parameter(turn);
        if (stack.has_quads) {
            if (count(turn) > 0) *reinterpret_cast<Quad<T>*>(first) = quad;
        } else {
            FOR_QUAD(i) if (i < count(turn)) first[i] = quad.at[i];
        }
    }

    template <typename T>
    __device__ Quad<T>& in_x(const Batch& a, int turn) const {
        return *reinterpret_cast<Quad<T>*>(static_cast<T*>(a.x) + x_start + turn * ROWS_AT_ONCE * x_stride);
    }

    // From either order of the elements to the other.
    __device__ void reorder(Quad<float> (&values)[TURNS]) const {
        __shared__ float staged[TILE][TILE + 1];
        if (!is_tall) return;
        FOR_TURNS(turn) FOR_QUAD(i) staged[own_row + turn * ROWS_AT_ONCE][own_column + i] = values[turn].at[i];
        __syncthreads();
        FOR_TURNS(turn) FOR_QUAD(i) values[turn].at[i] = staged[own_column + i][own_row + turn * ROWS_AT_ONCE];
    }
};

// Advances the momentum, zeroes the gradient, and writes Nesterov's step to X and the tile's squared norm.
template <typename T>
__device__ void advance(const Batch& a) {
    Tile tile(a, a.short_tiles * a.long_tiles);
    const Stack& stack = tile.stack;
    Quad<float> steps[TURNS], moments[TURNS];
    FOR_TURNS(turn) {
        steps[turn] = tile.load(stack.gradients, turn);
        moments[turn] = tile.load(stack.momentum, turn);
    }
    float norm = root_of_sum(a.squares, a.segments), squares = 0;
    float share = (1 - a.momentum) * clip_factor(norm, a.clip, a.clip_eps);
    FOR_TURNS(turn) {
        FOR_QUAD(i) {
            float &moment = moments[turn].at[i], &step = steps[turn].at[i];
            moment = a.momentum * moment + share * step;
            step = isfinite(norm) ? a.momentum * moment + share * step : 0.0f;
            squares += step * step;
        }
        if (!stack.is_overwritten) tile.store(stack.gradients, turn, Quad<float>{});
        if (isfinite(norm)) tile.store(stack.momentum, turn, moments[turn]);
    }
    tile.reorder(steps);
    FOR_TURNS(turn) tile.in_x<T>(a, turn) = steps[turn].template as<T>();
    squares = block_sum(squares);
    if (threadIdx.x == 0) a.tile_squares[blockIdx.x] = squares;
}

// Divides each matrix of X by its norm, in place. A column of the grid shares a band of one tile's height.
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
    for (int first = blockIdx.y * 2 * BLOCK + threadIdx.x; first < packs; first += gridDim.y * 2 * BLOCK) {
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
    Quad<float> directions[TURNS], weights[TURNS];
    FOR_TURNS(turn) {
        directions[turn] = Quad<T>(tile.in_x<T>(a, turn)).template as<float>();
        weights[turn] = tile.load(stack.weights, turn);
    }
    if (!isfinite(root_of_sum(a.squares, a.segments))) return;
    tile.reorder(directions);
    FOR_TURNS(turn) {
        FOR_QUAD(i) weights[turn].at[i] = stack.kept * weights[turn].at[i] - stack.rate * directions[turn].at[i];
        tile.store(stack.weights, turn, weights[turn]);
        if (stack.rounded_weights) tile.store(stack.rounded_weights, turn, weights[turn].template as<bf16>());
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
