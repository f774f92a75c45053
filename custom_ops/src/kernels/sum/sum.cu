#include "packs.cuh"

template <typename T>
struct Arguments {
    Rows<T> first, second, out;
    float first_factor, second_factor;
    int rows, columns;
};

template <bool FAST, typename T>
__device__ void sum(const Arguments<T>& a) {
    auto [row, column, count] = Element(a.rows, a.columns);
    auto first = load<FAST>(a.first, row, column, count), second = load<FAST>(a.second, row, column, count);
    Floats out;
    FOR_PACK(i) out[i] = a.first_factor * first[i] + a.second_factor * second[i];
    store<FAST>(a.out[row] + column, count, out);
}

PACKED_KERNEL(sum, Arguments, (BLOCK), sum)
