//! Our product kernel for Hopper, at sizes that fill the card: which shapes it takes, and that it keeps groups apart.

use candle_core::{DType, Device, Result, Tensor};
use hybrid_ops::kernels::Kernels::{Candle, Fused};
use hybrid_ops::kernels::experts::ExpertRows::{Gathered, Sorted};
use hybrid_ops::kernels::experts::{GroupedGradient, GroupedProduct};
use hybrid_ops::kernels::gemm::Gemm;
use hybrid_ops::kernels::router::Routing;
use hybrid_ops::kernels::{Kernels, mlp};
use hybrid_ops::{backend, profile, selftest};

use crate::{noise, relative_error};

/// Small integers, whose sums of products are exact in f32: so any wrong term shows.
fn integers(dims: &[usize], card: &Device) -> Result<Tensor> {
    noise(dims, DType::F32, card).round()?.to_dtype(DType::BF16)
}

fn unwritten(rows: usize, columns: usize, card: &Device) -> Result<Tensor> {
    Tensor::full(f32::NAN, (rows, columns), card)?.to_dtype(DType::BF16)?.contiguous()
}

/// How many of our product kernel's instances `run` launches.
fn own_products(run: impl FnOnce() -> Result<()>) -> Result<usize> {
    let (result, kernels) = profile::record(run)?;
    result.map(|()| kernels.iter().filter(|kernel| kernel.name.starts_with("product")).count())
}

/// Gives `[activated, d_projected]`, and how many of the two passes were one kernel.
fn dense(kernels: Kernels, [tokens, hidden, width]: [usize; 3], card: &Device) -> Result<([Tensor; 2], usize)> {
    dense_into(kernels, &unwritten(tokens, 3 * hidden, card)?, [hidden, width])
}

/// The results lie side by side in `room`.
fn dense_into(kernels: Kernels, room: &Tensor, [hidden, width]: [usize; 2]) -> Result<([Tensor; 2], usize)> {
    let card = room.device();
    let x = &integers(&[room.dim(0)?, width], card)?;
    let gate_up = &integers(&[2 * hidden, width], card)?.t()?;
    let down = &integers(&[width, hidden], card)?;
    let activated = room.narrow(1, 0, hidden)?;
    let d_projected = room.narrow(1, hidden, 2 * hidden)?;
    let product = |b| Gemm { a: x, b, alpha: 1.0 / 32.0, plus: None, round_operands: false };
    let fused = own_products(|| {
        let kept = mlp::swiglu(kernels, &product(gate_up), &activated)?;
        mlp::swiglu_backward(kernels, &product(down), &kept, &d_projected).map(drop)
    })?;
    Ok(([activated, d_projected], fused))
}

#[test]
#[ignore = "needs a Hopper card and --features cuda"]
fn swiglu_is_in_the_epilogue_where_tiles_fill_the_card() -> Result<()> {
    let card = backend::open_cuda(0)?;
    let large = [[520, 328, 24], [1030, 712, 136], [4500, 776, 8], [4003, 1528, 1032]];
    let small = [[16, 2816, 1024], [4096, 1001, 64]];
    let forward_only = [512, 3584, 1024];
    let counts = large.map(|shape| (shape, 2)).into_iter().chain(small.map(|shape| (shape, 0)));
    for (shape, count) in counts.chain([(forward_only, 1)]) {
        let (actual, fused) = dense(Fused, shape, &card)?;
        let (expected, _) = dense(Candle, shape, &card)?;
        assert_eq!(fused, count, "{shape:?}");
        let errors = Vec::from_iter(actual.iter().zip(&expected).map(|(ours, plain)| relative_error(ours, plain)));
        // The gate's gradient comes from the rounded `activated`, and so may differ by one rounding.
        assert!(errors[0] < 1e-3 && errors[1] < 2f64.powi(-8), "{shape:?}: {errors:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a Hopper card and --features cuda"]
fn rows_may_lie_past_the_first_2_to_the_31_elements() -> Result<()> {
    let card = backend::open_cuda(0)?;
    let [tokens, hidden, width] = [520, 328, 24];
    let room = backend::empty(&[tokens, 1 << 22], DType::BF16, &card)?;
    let (far, fused) = dense_into(Fused, &room, [hidden, width])?;
    let (near, _) = dense(Fused, [tokens, hidden, width], &card)?;
    assert_eq!(fused, 2);
    for (far, near) in far.iter().zip(&near) {
        let last = |all: &Tensor| backend::download(&all.narrow(0, tokens - 1, 1)?);
        assert_eq!(relative_error(&last(far)?, &last(near)?), 0.0);
    }
    Ok(())
}

#[test]
#[ignore = "needs a Hopper card and --features cuda"]
fn the_fp8_checks_reach_the_one_kernel() -> Result<()> {
    let card = backend::open_cuda(0)?;
    let check = || selftest::run(&card, &[DType::BF16], "fp8: products with SwiGLU", |line| println!("{line}"));
    assert_eq!(own_products(|| check().map(|counts| assert_eq!(counts, (2, 0))))?, 2);
    Ok(())
}

const COUNTS: [usize; 9] = [1, 63, 64, 0, 65, 129, 2500, 256, 1100];
const WIDTH: usize = 1032;
const HIDDEN: usize = 520;

/// A step's six products, with a token for each row. Gives the results that have rows, then the two gradients.
fn grouped(kernels: Kernels, x: &Tensor) -> Result<(Vec<Tensor>, usize)> {
    let card = x.device();
    let rows = x.dim(0)?;
    let chosen: Vec<u32> = (0..).zip(COUNTS).flat_map(|(expert, count)| vec![expert; count]).collect();
    let routing = &Routing::of_choices(COUNTS.len(), &chosen, &noise(&[rows, 1], DType::F32, card))?;
    let gate_up = &integers(&[COUNTS.len(), 2 * HIDDEN, WIDTH], card)?;
    let down = &integers(&[COUNTS.len(), WIDTH, HIDDEN], card)?;
    let results = [HIDDEN, HIDDEN, 2 * HIDDEN, WIDTH, 2 * HIDDEN, WIDTH]
        .into_iter()
        .map(|columns| unwritten(rows, columns, card));
    let gradients = [gate_up, down].map(|w| w.to_dtype(DType::F32));
    let results = results.chain(gradients).collect::<Result<Vec<_>>>()?;
    let [first, activated, projected, y, d_projected, dx, d_gate_up, d_down] = &results[..] else { unreachable!() };
    let (alpha, round_operands) = (1.0 / 32.0, false);
    let product = |x, w, transposed| GroupedProduct {
        routing,
        x,
        w,
        transposed,
        alpha,
        plus: None,
        round_operands,
        is_step: false,
    };
    let gradient = |dy, x| GroupedGradient { routing, dy, x, alpha, round_operands };
    let own = own_products(|| {
        product(Gathered(x), gate_up, false).swiglu(kernels, Some(projected), first)?;
        product(Gathered(x), down, true).swiglu_backward(kernels, projected, d_projected, activated)?;
        product(Sorted(activated), down, false).run(kernels, y)?;
        product(Sorted(d_projected), gate_up, true).run(kernels, dx)?;
        gradient(Sorted(d_projected), Gathered(x)).add_to(kernels, d_gate_up)?;
        gradient(Gathered(x), Sorted(activated)).add_to(kernels, d_down)
    })?;
    Ok((results, own))
}

#[test]
#[ignore = "needs a Hopper card and --features cuda"]
fn grouped_products_match_the_plain_form_and_repeat() -> Result<()> {
    let x = integers(&[COUNTS.iter().sum(), WIDTH], &backend::open_cuda(0)?)?;
    let (actual, own) = grouped(Fused, &x)?;
    let errors = |others: &[Tensor]| Vec::from_iter(actual.iter().zip(others).map(|(a, b)| relative_error(a, b)));
    let (mut plain, _) = grouped(Candle, &x)?;
    // The kernel activates the projection as it is stored, which the plain form does only on its way back.
    plain[0] = plain[1].clone();
    let from_plain = errors(&plain);
    assert!(own == 6 && from_plain[2] == 0.0 && from_plain.iter().all(|&error| error < 1e-3), "{own}: {from_plain:?}");
    for _ in 0..3 {
        assert_eq!(errors(&grouped(Fused, &x)?.0), [0.0; 8]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a Hopper card and --features cuda"]
fn an_expert_reads_no_row_of_its_neighbours() -> Result<()> {
    let card = backend::open_cuda(0)?;
    let x = integers(&[COUNTS.iter().sum(), WIDTH], &card)?;
    let (clean, _) = grouped(Fused, &x)?;
    let start = |expert: usize| COUNTS[..expert].iter().sum();
    for parity in 0..2 {
        let (spoilt, spared): (Vec<_>, Vec<_>) = (0..COUNTS.len()).partition(|expert| expert % 2 == parity);
        let x = x.copy()?;
        for expert in spoilt.into_iter().filter(|&expert| COUNTS[expert] > 0) {
            x.slice_set(&unwritten(COUNTS[expert], WIDTH, &card)?, 0, start(expert))?;
        }
        let (actual, _) = grouped(Fused, &x)?;
        for expert in spared.into_iter().filter(|&expert| COUNTS[expert] > 0) {
            let own = |all: &Tensor| {
                if all.rank() == 3 { all.get(expert) } else { all.narrow(0, start(expert), COUNTS[expert]) }
            };
            for (index, (actual, clean)) in actual.iter().zip(&clean).enumerate() {
                assert_eq!(relative_error(&own(actual)?, &own(clean)?), 0.0, "result {index} of expert {expert}");
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a Hopper card and --features cuda"]
fn the_checks_of_the_head_and_of_the_absorbed_norm_reach_their_kernels() -> Result<()> {
    let card = backend::open_cuda(0)?;
    for (op, part, kernel) in [("head", "0 x ", "product_exponential"), ("mlp", "normed", "norm_fold")] {
        let is_wanted = |case: &selftest::Case| case.name.starts_with(op) && case.name.contains(part);
        let cases = Vec::from_iter(selftest::cases().into_iter().filter(is_wanted));
        assert!(cases.len() >= 2, "{op}");
        for case in cases {
            let name = case.name.clone();
            let (counts, kernels) = profile::record(|| selftest::run_cases(&card, &[DType::BF16], vec![case], |_| {}))?;
            assert_eq!(counts?, (1, 0), "{name}");
            assert!(kernels.iter().any(|own| own.name == kernel), "{name}");
        }
    }
    Ok(())
}
