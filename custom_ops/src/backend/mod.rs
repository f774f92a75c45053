//! What differs between devices: memory, transfers, timing, and the means to run a kernel.

#![allow(unsafe_code)]

mod clock;
pub mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod device;
mod memory;
pub mod metal;

pub use clock::{Moment, time};
pub use device::{MemoryUse, device_memory, device_name, open_cuda, open_metal};
pub use memory::{Readback, assign, download, empty, empty_rows, zero, zeros};
pub(crate) use memory::{checked_bytes, upload, with_poisoned_memory};
