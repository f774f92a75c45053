// The instances of the product kernel. `product_t` reads B transposed, `gather` gathers A, and `accumulate_t` stores
// the transpose.

#include "accumulate.cuh"
#include "epilogues.cuh"
#include "pipeline.cuh"
#include "schedules.cuh"

struct RowsArguments {
    Operands operands;
    Shape shape;
    Scaling scaling;
    Outputs outputs;
};

struct GradientArguments {
    Operands operands;
    TensorMap gradient;
    Shape shape;
    // Where the map starts.
    float* values;
    float* squares;
    float alpha;
};

template <bool TRANSPOSE_B, bool GATHER> using RowsForm = Form<bf16, false, TRANSPOSE_B, GATHER, 2>;
using GradientForm = Form<bf16, true, true, true, 2>;

#define ROWS_KERNEL(name, TRANSPOSE_B, GATHER, Epilogue)                  \
    PRODUCT_KERNEL(name, RowsArguments, 2, RowsForm<TRANSPOSE_B, GATHER>, \
                   GroupsOfRows<RowsForm<TRANSPOSE_B, GATHER>, Epilogue::PAIRED ? 128 : 256>, Epilogue)

#define GRADIENT_KERNEL(name, TRANSPOSE) \
    PRODUCT_KERNEL(name, GradientArguments, 2, GradientForm, GroupsOfInners<GradientForm>, Accumulate<TRANSPOSE>)

ROWS_KERNEL(product_store, false, false, Store)
ROWS_KERNEL(product_t_store, true, false, Store)
ROWS_KERNEL(product_exponential, false, false, Exponential)
ROWS_KERNEL(product_swiglu, false, false, Swiglu)
ROWS_KERNEL(product_normed_swiglu, false, false, NormedSwiglu)
ROWS_KERNEL(product_gather_swiglu, false, true, Swiglu)
ROWS_KERNEL(product_t_swiglu_gradient, true, false, SwigluGradient)
ROWS_KERNEL(product_t_gather_swiglu_gradient, true, true, WeightedSwigluGradient)
GRADIENT_KERNEL(product_gather_accumulate, false)
GRADIENT_KERNEL(product_gather_accumulate_t, true)
