//! The CUDA back end: launching our kernels on candle's stream, cuBLASLt, and copies that do not stall the stream.
//!
//! Everything runs on the one stream of the tensors' device, which also allocates and frees them. So a buffer may be
//! dropped as soon as the last kernel that uses it is queued. Only the copies of `pinned` run beside it.

mod arguments;
mod blas;
mod gpu;
pub(crate) mod graph;
pub(crate) mod packs;
mod per_device;
pub(super) mod pinned;
pub(super) mod pool;
pub(super) mod staging;
mod tensor_map;
mod transfer;

pub(crate) use arguments::{Pointer, Rows};
pub(crate) use blas::{Fp8Operands, Operand, Product};
pub(crate) use gpu::{Gpu, Launch, check_build, open};
pub(crate) use tensor_map::TensorMap;
pub(super) use transfer::{assign, assign_staged, can_stage, download, start_readback, upload, zero};
