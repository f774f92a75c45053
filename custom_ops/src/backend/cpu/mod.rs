//! What the CPU kernels are built from: views, vectors, threads and one register-blocked product.
//!
//! `docs/cpu-kernels.md` explains the design and the rules that keep results the same for any number of threads.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg_attr(not(target_arch = "x86_64"), path = "no_bf16.rs")]
mod bf16;
mod dots;
mod fetch;
mod level;
mod matrix;
pub(super) mod memory;
mod product;
pub(crate) mod rows;
mod scratch;
mod threads;
mod transpose;
mod vector;

pub(crate) use bf16::Bf16Unit;
pub(crate) use dots::{Bf16Rows, DOT_BLOCK, DOT_STREAMS, DotRows, dots, for_dot_shares};
pub(crate) use fetch::{fetch, fetch_after, fetch_row};
pub use level::Level;
pub(crate) use level::{once, vectorized};
pub(crate) use matrix::{Matrix, Operand, Row};
pub(crate) use memory::bf16_zeros;
pub use memory::{keep_freed_memory, return_freed_memory};
pub(crate) use product::{PACKED_DEPTH, PACKED_STRIDE, Product, TILE_ROWS, Zeros, tile_columns};
pub(crate) use pulp::Simd;
pub(crate) use scratch::Scratch;
pub(crate) use threads::{Extent, as_if_on_threads, for_row_blocks, nth, parallel, sum_row_blocks, threads_for};
pub use threads::{join_thread_pool, with_threads_awake};
pub(crate) use transpose::transpose;
pub(crate) use vector::{Lanes, Vector};

/// Whether this processor multiplies bf16 faster than f32. If not, `round_operands` changes nothing.
pub fn has_bf16_products() -> bool {
    Bf16Unit::current().is_some()
}
