//! What differs between devices: memory, transfers, timing, and the means to run a kernel.

#![allow(unsafe_code)]

#[cfg(any(feature = "cuda", test))]
mod architecture;
mod bump;
mod clock;
mod copy;
pub mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod device;
mod host;
mod memory;
mod memory_use;
pub mod metal;
mod pages;
mod poison;
mod replay;
mod stored;

pub use bump::BumpAllocator;
pub use clock::{Moment, time};
pub(crate) use copy::upload;
pub use copy::{Readback, assign, download, zero};
pub use device::{check_cuda_build, device_memory, device_name, keep_at_most, open_cuda, open_metal};
pub use host::{CopyStream, HostBuffer, Transfer};
pub(crate) use memory::checked_bytes;
pub use memory::{empty, empty_rows, zeros};
pub use memory_use::MemoryUse;
pub(crate) use poison::with_poisoned_memory;
pub use replay::Replay;
pub use stored::{first_beyond, from_stored, to_stored};
