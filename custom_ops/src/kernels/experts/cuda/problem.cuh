// A grouped product as its kernels get it. portable.rs has the same structs.
#pragma once

#include "swiglu.cuh"

// A matrix whose rows may be picked by `indices`.
template <typename T>
struct Factor {
    Rows<const T> rows;
    const uint32_t* indices;  // may be null
    int aligned;              // whether each row starts on a multiple of 16 bytes

    __device__ const T* operator[](int64_t row) const { return rows[indices ? __ldg(indices + row) : row]; }
};

enum Finish { STORE, SWIGLU, SWIGLU_BACKWARD };

template <typename T>
struct Product {
    Factor<T> x, w;  // w has each expert's matrix below the one before
    Rows<T> plus, out;
    Swiglu<T> swiglu;
    const uint32_t *offsets, *row_experts;
    float alpha;
    int experts, inner, columns;
    int transposed, finish;
    int whole_packs;  // whether `plus` and the results are bf16, aligned, and made of whole packs
};
