//! Matrix products through cuBLASLt. A shape's algorithm is chosen once, and every choice gives the same bits.

mod clusters;
mod plan;
mod product;
mod tuning;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;

use candle_core::{Device, Result};

use self::plan::{Library, Plan};
use self::product::Key;
pub(crate) use self::product::{Fp8Operands, Operand, Product};
use super::Gpu;
use super::per_device::{PerDevice, lock};
use crate::profile;

/// Batches of uneven length bring new shapes without end, so both the plans kept and the time spent on them are capped.
const MAX_PLANS: usize = 4096;
const MAX_TUNINGS: usize = 48;
/// Those batches give the head's products a new shape at nearly every step, for a single use.
const USES_BEFORE_TUNING: usize = 2;

struct Blas {
    library: Library,
    plans: HashMap<Key, Plan>,
    tunings: usize,
}

// SAFETY: cuBLASLt's handles belong to no thread, and this is kept behind a mutex.
unsafe impl Send for Blas {}

impl Blas {
    /// The device's context must be bound to this thread, as `Gpu::of` leaves it.
    fn of(device: &Device) -> Result<&'static Mutex<Self>> {
        static ALL: PerDevice<Mutex<Blas>> = PerDevice::new();
        ALL.get(device, || Ok(Mutex::new(Self { library: Library::new(device)?, plans: HashMap::new(), tunings: 0 })))
    }
}

impl Product {
    /// # Safety
    /// The operands must describe buffers on `device` of the stated sizes and types.
    pub unsafe fn run(&self, device: &Device) -> Result<()> {
        let gpu = Gpu::of(device)?;
        let mut blas = lock(Blas::of(device)?);
        let Blas { library, plans, tunings } = &mut *blas;
        if plans.len() >= MAX_PLANS {
            plans.clear();
        }
        let plan = match plans.entry(self.key()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Plan::new(self, library)?),
        };
        // SAFETY: the plan was made for this product's layouts, and the caller vouches for the buffers.
        let queue = |plan: &Plan, algorithm: &_| unsafe { plan.queue(self, algorithm, library, gpu) };
        let is_tunable = tuning::is_worthwhile(self);
        plan.tunable_uses += usize::from(is_tunable);
        if is_tunable && plan.tunable_uses == USES_BEFORE_TUNING && *tunings < MAX_TUNINGS {
            *tunings += 1;
            plan.algorithm =
                tuning::fastest_equal(self, &plan.alternatives, device, |algorithm| queue(plan, algorithm))?
                    .unwrap_or(plan.algorithm);
        }
        let kind = if self.fp8.is_some() { "fp8 gemm" } else { "gemm" };
        let name = profile::is_recording().then(|| format!("{kind} {} x {} x {}", self.m, self.n, self.k));
        let name = name.unwrap_or_default();
        gpu.profiled(&name, || queue(plan, &plan.algorithm))
    }
}
