//! Products of many shapes, on both sides of the line between our kernel for small ones and cuBLASLt.

use candle_core::{DType, Device, Result, Tensor};
use hybrid_ops::kernels::Kernels::Fused;
use hybrid_ops::kernels::Scaled;
use hybrid_ops::kernels::gemm::Gemm;
use hybrid_ops::{backend, profile};

use crate::noise;

/// Small integers, whose sums of products are exact in f32: so any wrong term shows.
fn integers(rows: usize, columns: usize, is_transposed: bool, dtype: DType, device: &Device) -> Result<Tensor> {
    let stored = if is_transposed { [columns, rows] } else { [rows, columns] };
    let matrix = noise(&stored, DType::F32, &Device::Cpu).round()?.to_dtype(dtype)?.to_device(device)?;
    if is_transposed { matrix.t() } else { Ok(matrix) }
}

fn on_host(matrix: &Tensor) -> Result<Tensor> {
    matrix.to_device(&Device::Cpu)?.to_dtype(DType::F32)
}

/// `out += a b`. Gives whether our kernel ran.
fn check([m, n, k]: [usize; 3], transposed: [bool; 2], out_type: DType, card: &Device) -> Result<bool> {
    let (a, b) = (integers(m, k, transposed[0], DType::BF16, card)?, integers(k, n, transposed[1], DType::BF16, card)?);
    let out = integers(m, n, false, out_type, card)?;
    let (product, before) = (on_host(&a)?.matmul(&on_host(&b)?)?, on_host(&out)?);
    let plus = Some(Scaled { factor: 1.0, tensor: &out });
    let (result, kernels) =
        profile::record(|| Gemm { a: &a, b: &b, alpha: 1.0, plus, round_operands: false }.run(Fused, &out))?;
    result?;

    let (actual, is_ours) = (on_host(&out)?.to_vec2::<f32>()?, kernels[0].name.starts_with("gemm_small"));
    let rounded = |matrix: &Tensor| on_host(&matrix.to_dtype(out_type)?);
    let sum_with = |product: &Tensor| rounded(&(product + &before)?)?.to_vec2::<f32>();
    // Some of cuBLASLt's algorithms round the product before they add to it. Ours must round once.
    let is_exact = actual == sum_with(&product)? || (!is_ours && actual == sum_with(&rounded(&product)?)?);
    assert!(is_exact, "{m} x {n} x {k} by {}, transposed {transposed:?}, to {out_type:?}", kernels[0].name);
    Ok(is_ours)
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn products_of_integers_are_exact() -> Result<()> {
    let (card, mut counts) = (backend::open_cuda(0)?, [0; 2]);
    for k in [1, 8, 40, 64, 72, 131, 264, 512, 520, 2048, 2056] {
        for [m, n] in [[1, 8], [8, 12], [17, 16], [24, 136], [131, 24], [720, 48]] {
            for transposed in [[false, false], [false, true], [true, false], [true, true]] {
                for out_type in [DType::BF16, DType::F32] {
                    counts[usize::from(check([m, n, k], transposed, out_type, &card)?)] += 1;
                }
            }
        }
    }
    assert!(counts.iter().all(|&count| count > 150), "cuBLASLt and our kernel ran {counts:?} times");
    Ok(())
}
