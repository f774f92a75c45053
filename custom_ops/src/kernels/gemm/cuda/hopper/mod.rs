//! Our own product kernel for Hopper, with its epilogues and its grouped forms. `docs/product-kernel.md` has the design.
//!
//! Its callers have checked their shapes. It takes bf16 whose rows start and end on multiples of 16 bytes, and leaves
//! anything else to them.

mod gradient;
mod launch;
mod rows;

pub(crate) use self::gradient::GradientProduct;
pub(crate) use self::launch::{Factor, Operands, Shape, gain, launch, takes};
pub(crate) use self::rows::{Epilogue, RowsProduct, Scaling, row_sum_parts};
