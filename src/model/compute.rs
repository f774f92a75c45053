//! Where a model computes, in which type, and with which kernels.

use std::fmt;

use candle_core::{DType, Device};
use hybrid_ops::backend;
use hybrid_ops::kernels::{Kernels, fp8, wide};

use crate::console::warning;
use crate::error::{Error, Result, bad_input, failure};
use crate::model::compute_choice::{DeviceChoice, KernelChoice, Precision};

pub(crate) const GIB: f64 = (1u64 << 30) as f64;
const MEMORY_REMEDIES: &str = "in training, set `train.memory_gib` below that, and the plan will take less";

#[derive(Clone, Debug)]
pub(crate) struct Compute {
    pub device: Device,
    /// The type of activations, and of the matrices that products read.
    pub dtype: DType,
    /// bf16 on a CPU: activations stay f32, and only the products round their operands.
    pub round_products: bool,
    /// Training runs the blocks' wide products in FP8. All else is as in bf16.
    pub fp8: bool,
    /// Frozen matrices are stored with room for their adapters. That saves launches, so it is for CUDA.
    pub joins_in_place: bool,
    pub kernels: Kernels,
}

impl Compute {
    pub(crate) fn open(device: DeviceChoice, precision: Precision, kernels: KernelChoice) -> Result<Self> {
        let opened = match device {
            DeviceChoice::Cpu => Ok(Device::Cpu),
            DeviceChoice::Cuda(ordinal) => backend::open_cuda(ordinal),
            DeviceChoice::Metal => backend::open_metal(),
            // A card that only needs another build is an error: the CPU would be far too slow a substitute.
            DeviceChoice::Auto if cfg!(feature = "cuda") => backend::check_cuda_build(0).and_then(|()| {
                backend::open_cuda(0).or_else(|cause| {
                    warning!("no CUDA card could be opened ({cause}): using the CPU");
                    Ok(Device::Cpu)
                })
            }),
            DeviceChoice::Auto if cfg!(feature = "metal") => backend::open_metal().or_else(|cause| {
                warning!("no Metal GPU could be opened ({cause}): using the CPU");
                Ok(Device::Cpu)
            }),
            DeviceChoice::Auto => Ok(Device::Cpu),
        };
        let device = opened.map_err(|cause| bad_input!("cannot use the device `{device}`: {cause}"))?;
        let fp8 = precision == Precision::Fp8;
        if fp8 {
            fp8::check_device(&device)
                .map_err(|cause| bad_input!("cannot use `precision = \"fp8\"`: {cause}; use \"bf16\""))?;
        }
        let bf16 = fp8 || precision == Precision::Bf16 || (precision == Precision::Auto && device.is_cuda());
        if fp8 && device.is_cpu() {
            warning!(
                "a CPU only imitates FP8: `precision = \"fp8\"` rounds as a card does, and is much slower than f32"
            );
        } else if bf16 && device.is_cpu() && !backend::cpu::has_bf16_products() {
            warning!("this processor has no fast bf16 products, so `precision = \"bf16\"` computes in f32");
        }
        let dtype = if bf16 && !device.is_cpu() { DType::BF16 } else { DType::F32 };
        if kernels == KernelChoice::Fused {
            hybrid_ops::selftest::check_first_use(&device, dtype)?;
        }
        Ok(Self {
            dtype,
            round_products: bf16 && device.is_cpu() && backend::cpu::has_bf16_products(),
            fp8,
            joins_in_place: device.is_cuda() && !fp8,
            kernels: if kernels == KernelChoice::Fused { Kernels::Fused } else { Kernels::Candle },
            device,
        })
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.device.is_cpu()
    }

    /// The type of master weights, gradients, gates and states: f32, or f64 in gradient checks.
    pub(crate) fn wide(&self) -> DType {
        wide(self.dtype)
    }

    pub(crate) fn device_name(&self) -> String {
        backend::device_name(&self.device).unwrap_or_else(|_| format!("{:?}", self.device.location()))
    }

    /// Turns the driver's word for a failed allocation into figures and remedies.
    pub(crate) fn explain_exhaustion(&self, error: Error) -> Error {
        if !["OUT_OF_MEMORY", "ErrorOutOfMemory", "metal resource: Buffer"]
            .iter()
            .any(|word| error.to_string().contains(word))
        {
            return error;
        }
        let Ok(Some(memory)) = backend::device_memory(&self.device) else { return error };
        let peak = memory.peak as f64 / GIB;
        failure!("out of memory on {}, with {peak:.2} GiB held by this run; {MEMORY_REMEDIES}", self.device_name())
    }

    /// Whether no product reads more of a weight than bf16 holds.
    pub(crate) fn rounds_weights_to_bf16(&self) -> bool {
        self.round_products || self.dtype == DType::BF16
    }

    pub(crate) fn precision_name(&self) -> &'static str {
        match self {
            Self { fp8: true, .. } => "fp8",
            Self { round_products: true, .. } => "bf16",
            Self { dtype, .. } => dtype.as_str(),
        }
    }
}

impl fmt::Display for Compute {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernels = if self.kernels == Kernels::Fused { "fused" } else { "plain candle" };
        write!(formatter, "{}, {}, {kernels} kernels", self.device_name(), self.precision_name())
    }
}
