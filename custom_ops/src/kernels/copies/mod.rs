//! Many small copies that are made again and again, in one launch on CUDA.

#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

use super::check::Check;
use super::sum::Sum;
use super::{Kernels, Scaled};
#[cfg(feature = "cuda")]
use super::{Route, route};
#[cfg(feature = "cuda")]
use crate::indices::DeviceTables;

/// `to = factor * from`, both `[N, C]`.
pub struct ScaledCopy {
    pub from: Tensor,
    pub factor: f64,
    pub to: Tensor,
}

/// No copy writes what another reads or writes.
pub struct Copies {
    all: Vec<ScaledCopy>,
    #[cfg(feature = "cuda")]
    tables: DeviceTables,
}

impl Copies {
    /// All have one type and one device.
    pub fn new(all: Vec<ScaledCopy>) -> Result<Self> {
        for copy in &all {
            let check = Check::new("copies", "from", &copy.from)?;
            check.activation("to", &copy.to, check.columns)?;
            let is_alike = copy.to.dtype() == all[0].to.dtype() && copy.to.device().same_device(all[0].to.device());
            check.that(is_alike, "all must have one type and one device")?;
        }
        Ok(Self {
            all,
            #[cfg(feature = "cuda")]
            tables: DeviceTables::default(),
        })
    }

    pub fn run(&self, kernels: Kernels) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(first) = self.all.first()
            && matches!(route(kernels, &first.to), Route::Cuda)
        {
            return cuda::run(self, &first.to);
        }
        self.all.iter().try_for_each(|ScaledCopy { from, factor, to }| {
            Sum { first: Scaled { factor: *factor, tensor: from }, second: None }.run(kernels, to)
        })
    }
}
