//! Every op of a training step, with an explicit forward and backward. Those that decoding needs in another form have
//! it as `step`, for one token of each of several sequences.
//!
//! An op is a struct of its inputs and options. Its `mod.rs` checks the arguments and picks an implementation:
//! `reference.rs` (plain candle ops, differentiated by candle), `cpu.rs`, `cuda.rs` or `metal.rs`. The fused ones rely
//! on those checks and repeat none.
//!
//! Conventions, with N the tokens of a batch:
//! - An *activation* is an `[N, columns]` matrix in the compute type. Its rows are contiguous but may lie further
//!   apart than their length, so a column slice of a merged projection needs no copy.
//! - A *wide* tensor is contiguous and f32 (f64 when computing in f64, which only the plain forms do).
//! - The caller allocates outputs, and the op writes every element of them. Outputs overlap nothing.
//! - A parameter's gradient is wide and is added to; `None` stands for a frozen parameter.

#![allow(unsafe_code)]

/// Calls `$function` of the op's `cpu`, `cuda`, `metal` or `reference` module, whichever suits `$tensor`.
macro_rules! dispatch {
    ($name:literal, $kernels:expr, $tensor:expr, $function:ident($($argument:expr),*)) => {
        match $crate::kernels::route($kernels, $tensor) {
            $crate::kernels::Route::Cpu => $crate::profile::on_host($name, || cpu::$function($($argument),*)),
            #[cfg(feature = "cuda")]
            $crate::kernels::Route::Cuda => cuda::$function($($argument),*),
            $crate::kernels::Route::Metal => metal::$function($($argument),*),
            $crate::kernels::Route::Candle => {
                $crate::profile::on_host(concat!("candle:", $name), || reference::$function($($argument),*))
            }
        }
    };
}

/// Evaluates `$cpu` or `$cuda` where those kernels serve, and otherwise `$composed`, which puts a decoding op together
/// from the training ops and plain candle ones. With [`Kernels::Candle`], that is its plain form.
macro_rules! dispatch_decoding {
    ($name:literal, $kernels:expr, $tensor:expr, $steps:expr, $cpu:expr, $cuda:expr, $composed:expr) => {
        match $crate::kernels::decoding_route($kernels, $tensor, $steps)? {
            $crate::kernels::Route::Cpu => $crate::profile::on_host($name, || $cpu),
            #[cfg(feature = "cuda")]
            $crate::kernels::Route::Cuda => $cuda,
            _ => $crate::backend::metal::releasing(|| $composed),
        }
    };
}

pub mod activation;
pub mod adamw;
pub mod attention;
mod check;
mod clip;
pub mod conv;
pub mod copies;
pub mod cross_entropy;
pub mod differential;
pub mod draw;
pub mod dropout;
pub mod embedding;
pub mod experts;
pub mod fp8;
pub mod gates;
pub mod gdn;
pub mod gemm;
pub mod kl_divergence;
mod metal_layout;
pub mod mlp;
pub mod muon;
pub mod norm;
mod plain;
pub mod quantised;
pub mod rotary;
pub mod router;
pub mod sampling;
pub mod sum;
pub mod thin;

use candle_core::{DType, Device, Tensor};

pub use crate::indices::TokenIds;
use crate::slow_path::announce_slow_path;
pub use crate::steps::Steps;

/// Which implementation of the ops to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernels {
    Fused,
    /// The plain candle forms: slow, for checking.
    Candle,
}

/// `factor * tensor`.
#[derive(Clone, Copy)]
pub struct Scaled<'a> {
    pub factor: f64,
    pub tensor: &'a Tensor,
}

/// The type of parameters, gates, states and sums when activations are `dtype`.
pub fn wide(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

enum Route {
    Cpu,
    #[cfg(feature = "cuda")]
    Cuda,
    Metal,
    Candle,
}

fn decoding_route(kernels: Kernels, tensor: &Tensor, steps: Option<&Steps>) -> candle_core::Result<Route> {
    let route = route(kernels, tensor);
    if matches!(route, Route::Metal) {
        announce_slow_path("decoding has no Metal kernels of its own: using those of training, and plain candle ops");
    }
    let has_idle_rows = steps.is_some_and(|steps| steps.slots.len() < steps.height);
    if has_idle_rows && matches!(route, Route::Cpu | Route::Metal | Route::Candle) {
        candle_core::bail!("only the CUDA kernels take a step with idle rows");
    }
    Ok(route)
}

fn route(kernels: Kernels, tensor: &Tensor) -> Route {
    match (kernels, tensor.device(), tensor.dtype()) {
        (Kernels::Candle, ..) => Route::Candle,
        _ if crate::backend::metal::takes(tensor) => Route::Metal,
        (_, Device::Cpu, DType::F32) => Route::Cpu,
        #[cfg(feature = "cuda")]
        (_, Device::Cuda(_), DType::F32 | DType::BF16) => Route::Cuda,
        (_, device, dtype) => {
            announce_slow_path(&format!(
                "no fused kernels for {dtype:?} on {:?}: using plain candle ops",
                device.location()
            ));
            Route::Candle
        }
    }
}
