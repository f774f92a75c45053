//! Matrix products through cuBLASLt. A shape's algorithm is chosen once, and every choice gives the same bits.

mod plan;
mod tuning;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use candle_core::{DType, Device, Error, Result, Tensor};
use cudarc::cublaslt::{result as lt, sys};

use self::plan::Plan;
use super::gpu::lock;
use super::{Gpu, Pointer};
use crate::backend::empty;
use crate::profile;

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Batches of uneven length bring new shapes without end, so both the plans kept and the time spent on them are capped.
const MAX_PLANS: usize = 4096;
const MAX_TUNINGS: usize = 48;
/// Those batches give the head's products a new shape at nearly every step, for a single use.
const USES_BEFORE_TUNING: usize = 2;

/// A row-major matrix, or the transpose of one.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub data: Pointer,
    pub stride: usize,
    pub transposed: bool,
}

/// `out[m, n] = alpha * a[m, k] b[k, n] + beta * plus[m, n]`, summed in f32. `plus` and `out` are not transposed.
pub(crate) struct Product {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub operand_type: DType,
    pub out_type: DType,
    pub alpha: f32,
    pub beta: f32,
    pub a: Operand,
    pub b: Operand,
    pub plus: Operand,
    pub out: Operand,
}

/// All that the choice of algorithm depends on: sizes, types, and each matrix's (stride, transposition, alignment).
type Key = ([usize; 3], [DType; 2], [(usize, bool, u32); 4]);

struct Library {
    handle: sys::cublasLtHandle_t,
    workspace: Tensor,
}

pub(super) struct Blas {
    library: Library,
    plans: HashMap<Key, Plan>,
    tunings: usize,
}

// SAFETY: cuBLASLt's handles belong to no thread, and `Gpu` keeps this behind a mutex.
unsafe impl Send for Blas {}

fn failed(error: lt::CublasError) -> Error {
    Error::msg(format!("cuBLASLt: {error:?}"))
}

impl Product {
    /// cuBLASLt is column-major, so it computes the transpose: b comes first.
    fn matrices(&self) -> [Operand; 4] {
        [self.b, self.a, self.plus, self.out]
    }

    fn key(&self) -> Key {
        let alignment = |data: Pointer| 1 << data.0.trailing_zeros().min(4);
        let matrices = self.matrices().map(|matrix| (matrix.stride, matrix.transposed, alignment(matrix.data)));
        ([self.m, self.n, self.k], [self.operand_type, self.out_type], matrices)
    }

    /// # Safety
    /// The operands must describe buffers on `device` of the stated sizes and types.
    pub unsafe fn run(&self, device: &Device) -> Result<()> {
        let gpu = Gpu::of(device)?;
        let mut blas = lock(&gpu.blas);
        let Blas { library, plans, tunings } = match &mut *blas {
            Some(blas) => blas,
            unmade => {
                let (handle, workspace) =
                    (lt::create_handle().map_err(failed)?, empty(&[WORKSPACE_BYTES], DType::U8, device)?);
                unmade.insert(Blas { library: Library { handle, workspace }, plans: HashMap::new(), tunings: 0 })
            }
        };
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
        let name =
            if profile::is_recording() { format!("gemm {} x {} x {}", self.m, self.n, self.k) } else { String::new() };
        gpu.profiled(&name, || queue(plan, &plan.algorithm))
    }
}
