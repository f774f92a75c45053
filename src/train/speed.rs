//! A card's peak arithmetic, of which a step's speed is given as a share.

use candle_core::DType;

use crate::model::Compute;

/// Dense bf16 TFLOP/s with f32 sums, from NVIDIA's data sheets. The first name that a card's name contains decides.
const PEAKS: &[(&str, f64)] = &[
    ("H100 PCIe", 756.0),
    ("H100 NVL", 835.0),
    ("H200 NVL", 835.0),
    ("H100", 989.0),
    ("H200", 989.0),
    ("A100", 312.0),
    ("L40S", 362.0),
    ("RTX 4090", 165.0),
];

/// In FLOP/s; `None` unless the card is known and computes in bf16.
pub(crate) fn peak_flops(compute: &Compute) -> Option<f64> {
    let name = compute.device_name();
    let (_, teraflops) = PEAKS.iter().find(|(card, _)| name.contains(card) && !name.contains("Laptop"))?;
    (compute.dtype == DType::BF16).then_some(teraflops * 1e12)
}
