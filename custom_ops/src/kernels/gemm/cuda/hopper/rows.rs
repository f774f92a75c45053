//! Products with a row of the result for each row of A: those of a forward pass, and the gradients of its inputs.

use candle_core::{Result, Tensor};

use super::launch::{Factor, Operands, Shape, TILE_COLUMNS, launch, takes};
use crate::backend::cuda::{Pointer, Rows};
use crate::kernels::Scaled;

/// `alpha * a w' + plus`, or if `transposed`, `alpha * a w + plus`.
pub(crate) struct RowsProduct<'a> {
    pub a: Factor<'a>,
    /// Each group's matrix below the last one's.
    pub w: &'a Tensor,
    pub transposed: bool,
    /// u32 `[groups + 1]`: where each group's rows start. Without it there is one group.
    pub offsets: Option<&'a Tensor>,
    pub alpha: f64,
    pub plus: Option<Scaled<'a>>,
}

/// As `epilogues.cuh` defines them. `weights` and `shifts` are f32, one for each row.
#[derive(Clone, Copy)]
pub(crate) enum Epilogue<'a> {
    Store {
        out: &'a Tensor,
    },
    Exponential {
        shifts: &'a Tensor,
        /// f32 `[rows, row_sum_parts]`.
        sums: &'a Tensor,
        out: &'a Tensor,
    },
    Swiglu {
        weights: Option<&'a Tensor>,
        /// `[gate | up]`, or if it is only as wide as `activated`, the gate.
        projected: Option<&'a Tensor>,
        activated: &'a Tensor,
    },
    NormedSwiglu {
        weights: &'a Tensor,
        gate: &'a Tensor,
        activated: &'a Tensor,
    },
    /// After a forward pass that kept only the gate.
    SwigluGradient {
        gate: &'a Tensor,
        activated: &'a Tensor,
        d_projected: &'a Tensor,
    },
    WeightedSwigluGradient {
        weights: &'a Tensor,
        /// f32 `[rows, row_sum_parts]`.
        d_weights: &'a Tensor,
        projected: &'a Tensor,
        d_projected: &'a Tensor,
        activated: &'a Tensor,
    },
}

#[repr(C)]
pub(crate) struct Scaling {
    pub plus: Rows,
    pub alpha: f32,
    pub beta: f32,
}

#[repr(C)]
struct Outputs {
    /// out, activated, gate, partner
    matrices: [Rows; 4],
    row_weights: Pointer,
    row_sums: Rows,
    keeps_up: i32,
}

#[repr(C)]
struct Arguments {
    operands: Operands,
    shape: Shape,
    scaling: Scaling,
    outputs: Outputs,
}

/// In how many parts the kernel writes a sum over a row of so many `columns`.
pub(crate) fn row_sum_parts(columns: usize) -> usize {
    columns.div_ceil(TILE_COLUMNS)
}

impl RowsProduct<'_> {
    /// Only the combinations that training runs are compiled.
    fn kernel(&self, epilogue: Epilogue) -> Option<&'static str> {
        Some(match (self.transposed, self.a.indices.is_some(), epilogue) {
            (false, false, Epilogue::Store { .. }) => "product_store",
            (true, false, Epilogue::Store { .. }) => "product_t_store",
            (false, false, Epilogue::Swiglu { .. }) => "product_swiglu",
            (false, false, Epilogue::NormedSwiglu { .. }) => "product_normed_swiglu",
            (false, false, Epilogue::Exponential { .. }) => "product_exponential",
            (false, true, Epilogue::Swiglu { .. }) => "product_gather_swiglu",
            (true, false, Epilogue::SwigluGradient { .. }) => "product_t_swiglu_gradient",
            (true, true, Epilogue::WeightedSwigluGradient { .. }) => "product_t_gather_swiglu_gradient",
            _ => return None,
        })
    }

    /// Gives false, and does nothing, if the kernel does not take this product.
    ///
    /// # Safety
    /// The shapes must agree with each other, the offsets must rise to the count of rows, and the indices lie in A.
    pub unsafe fn run(&self, epilogue: Epilogue) -> Result<bool> {
        let up;
        let (result, matrices, weights, row_sums) = match epilogue {
            Epilogue::Store { out } => (out, [Some(out), None, None, None], None, None),
            Epilogue::Swiglu { weights, projected, activated } => {
                (activated, [projected, Some(activated), None, None], weights, None)
            }
            Epilogue::NormedSwiglu { weights, gate, activated } => {
                (activated, [Some(gate), Some(activated), None, None], Some(weights), None)
            }
            Epilogue::Exponential { shifts, sums, out } => {
                (out, [Some(out), None, None, None], Some(shifts), Some(sums))
            }
            Epilogue::SwigluGradient { gate, activated, d_projected } => {
                (activated, [Some(d_projected), None, Some(gate), Some(activated)], None, None)
            }
            Epilogue::WeightedSwigluGradient { weights, d_weights, projected, d_projected, activated } => {
                up = projected.narrow(1, activated.dim(1)?, activated.dim(1)?)?;
                (activated, [d_projected, activated, projected, &up].map(Some), Some(weights), Some(d_weights))
            }
        };
        let plus = self.plus.map(|plus| plus.tensor);
        let Some(kernel) = self.kernel(epilogue) else { return Ok(false) };
        if !takes(self.a.matrix, matrices.into_iter().chain([Some(self.w), plus]))? {
            return Ok(false);
        }
        let (rows, columns) = result.dims2()?;
        let sizes = [rows, columns, self.a.matrix.dim(1)?];
        let shape = self.offsets.map_or(Ok(Shape::dense(sizes)), |offsets| Shape::grouped(sizes, offsets))?;
        let arguments = Arguments {
            operands: Operands::new(self.a, self.w, columns)?,
            shape: Shape { b_stride: self.w.dim(0)? as i32 / shape.groups, ..shape },
            scaling: Scaling {
                plus: Rows::of(plus)?,
                alpha: self.alpha as f32,
                beta: self.plus.map_or(0.0, |plus| plus.factor as f32),
            },
            outputs: Outputs {
                matrices: Rows::of_each(matrices)?,
                row_weights: Pointer::to(weights)?,
                row_sums: Rows::of(row_sums)?,
                keeps_up: matrices[0].is_some_and(|out| out.dims()[1] == 2 * columns).into(),
            },
        };
        // SAFETY: as the caller promises; the kernel clips its tiles to each group's rows and to the columns.
        unsafe { launch("product_sm90", kernel, result, &arguments) }.map(|()| true)
    }
}
