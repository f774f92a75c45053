//! Shapes that cross every kind of block boundary, in every layout, against a product in f64.

use candle_core::{DType, Device, Tensor};

use super::{Bf16Unit, Gemm, Scaled, multiply};
use crate::backend::cpu::{Level, as_if_on_threads};
use crate::backend::with_poisoned_memory;
use crate::selftest::normal_values;

/// (M, N, K)
const SHAPES: [(usize, usize, usize); 6] =
    [(1, 1, 1), (3, 70, 33), (8, 800, 17), (101, 37, 1100), (1030, 19, 5), (200, 270, 300)];

fn matrix(label: &str, rows: usize, columns: usize, transposed: bool) -> Tensor {
    let shape = if transposed { (columns, rows) } else { (rows, columns) };
    let values = Tensor::from_vec(normal_values(label, rows * columns), shape, &Device::Cpu).unwrap();
    let stored = values.to_dtype(DType::F32).unwrap();
    if transposed { stored.t().unwrap() } else { stored }
}

/// With a unit, the exact product is that of the operands rounded to nearest.
fn assert_products_match(unit: Option<Bf16Unit>) {
    for ((m, n, k), layout) in SHAPES.into_iter().flat_map(|shape| (0..4).map(move |layout| (shape, layout))) {
        let (a, b, before) =
            (matrix("a", m, k, layout & 1 > 0), matrix("b", k, n, layout & 2 > 0), matrix("c", m, n, false));
        let exact = |x: &Tensor, dtype| x.to_dtype(dtype).unwrap().to_dtype(DType::F64).unwrap().contiguous().unwrap();
        let operands = if unit.is_some() { DType::BF16 } else { DType::F32 };
        let product = exact(&a, operands).matmul(&exact(&b, operands)).unwrap();
        for factor in [None, Some(-2.0)] {
            let expected = ((&product * 0.5).unwrap() + exact(&before, DType::F32) * factor.unwrap_or(0.0)).unwrap();
            let expected: Vec<f64> = expected.flatten_all().unwrap().to_vec1().unwrap();
            let [alone, shared] = [1, 7].map(|threads| {
                let out = before.copy().unwrap();
                let plus = factor.map(|factor| Scaled { factor, tensor: &out });
                let op = Gemm { a: &a, b: &b, alpha: 0.5, plus, round_operands: unit.is_some() };
                with_poisoned_memory(|| as_if_on_threads(threads, || multiply(&op, unit, &out))).unwrap();
                out.flatten_all().unwrap().to_vec1::<f32>().unwrap()
            });
            let case = format!("{m} x {n} x {k}, layout {layout}, {:?}, {unit:?}", Level::current().name());
            let limit = 1e-5 * (k as f64).sqrt();
            assert!(alone.iter().zip(expected).all(|(&got, want)| (f64::from(got) - want).abs() < limit), "{case}");
            assert!(alone == shared, "{case}: the threads changed the result");
        }
    }
}

#[test]
fn f32_products_match_at_every_level() {
    for level in Level::available() {
        level.force(|| assert_products_match(None));
    }
}

#[test]
#[ignore = "needs a processor with AVX512-BF16"]
fn bf16_products_match_on_every_unit() {
    let units = Bf16Unit::available();
    assert!(!units.is_empty(), "this processor has neither AVX512-BF16 nor AMX");
    for unit in units {
        println!("{unit:?}");
        assert_products_match(Some(unit));
    }
}
