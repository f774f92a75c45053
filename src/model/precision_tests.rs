//! A whole model's gradients in bf16 and in FP8 against those in f32, each parameter apart.
//!
//! The model has trained a little. At its initial weights, honest rounding alone moves a gradient by enough to hide a
//! fault.

use std::collections::BTreeMap;

use candle_core::DType;
use hybrid_ops::kernels::Kernels;
use hybrid_ops::{backend, profile};

use super::fp8_tests::{every_option, fp8_on_cpu, fp8_on_cuda};
use super::tests::{EVERY_OPTION, gradients, on_cpu, relative_error, shaken};
use super::{Compute, Model, Role, parameter_list};
use crate::data::{Batch, NO_TARGET};
use crate::model::spec::{AdapterSpec, DepthScale, LoraSpec, ModelSpec};
use crate::random::Random;

const STEPS: u64 = 40;
const RATE: f64 = 2e-3;
/// The ids in the base's data, and in the adapters'.
const BASE_TOKENS: u64 = 20;
const TUNED_TOKENS: u64 = 24;
/// A parameter's error is the median over this many batches. Rounding spoils a batch now and then, and a fault all.
const BATCHES: usize = 5;

/// On relative errors.
struct Limits {
    loss: f64,
    gradient: f64,
    /// While the two maps of differential attention are still alike, lambda only scales what a norm then undoes. Its
    /// gradient is the small remainder.
    lambda: f64,
}

/// Over five seeds, the plain forms' gradients reach 0.026, and lambda's 0.2.
const BF16: Limits = Limits { loss: 5e-3, gradient: 0.05, lambda: 0.3 };
/// One rounding to e5m2 costs 0.05, and a gradient goes through many: on a CPU they reach 0.17.
const FP8: Limits = Limits { loss: 0.02, gradient: 0.25, lambda: 0.5 };

/// Documents that count through `tokens` ids, in steps of 1 to 3 that are mostly the same.
fn counting(label: &str, tokens: u64, lengths: &[u64]) -> Batch {
    let mut batch = Batch::default();
    for (piece, &length) in lengths.iter().enumerate() {
        let random = Random::new(piece as u64, label);
        let mut token = random.u64(0);
        let next = |place| {
            token = (token % tokens + if random.uniform(place) < 0.8 { 1 } else { 2 + place % 2 }) % tokens;
            token as u32
        };
        batch.push_piece(&Vec::from_iter((0..=length).map(next)));
    }
    batch
}

/// Moves each trainable parameter against its gradient, by `RATE` an entry on average.
fn train(model: &mut Model, tokens: u64) {
    let mut losses = Vec::new();
    for step in 0..STEPS {
        let (loss, found) = gradients(model, &counting(&step.to_string(), tokens, &[16; 4]), false);
        losses.push(loss);
        for (name, gradient) in found {
            let size = gradient.sqr().unwrap().mean_all().unwrap().to_scalar::<f32>().unwrap().sqrt();
            let moved = model.weight(&name).unwrap() - gradient * (RATE / f64::from(size + 1e-12));
            model.set_weight(&name, &moved.unwrap()).unwrap();
        }
    }
    assert!(losses[losses.len() - 1] < 0.9 * losses[0], "{losses:?}");
}

fn is_adapter(name: &str) -> bool {
    name.contains(".lora_") || name.ends_with(".token_rows")
}

/// A model with every option, and that model with adapters on every projection and token rows. Both are in f32.
fn trained_models(spec: ModelSpec) -> [Model; 2] {
    // Heads this narrow often have outputs near zero, whose rounding a norm with a small epsilon would magnify.
    let spec = ModelSpec { depth_scale: DepthScale::Norm, tie_embeddings: false, norm_eps: 1e-3, ..spec };
    let f32 = on_cpu(DType::F32, Kernels::Fused);
    let mut base = Model::new(&spec, &f32, &|_| true).unwrap();
    base.initialise(1).unwrap();
    train(&mut base, BASE_TOKENS);

    let projections = parameter_list(&spec).into_iter().filter(|info| info.role == Role::Projection);
    let adapters = projections.map(|info| AdapterSpec { parts: vec![info.name], rank: 4, alpha: 8.0 }).collect();
    let lora = LoraSpec { adapters, tokens: vec![20, 21, 23], rslora: false, dropout: 0.0, quantize: None };
    let mut adapted = Model::new(&ModelSpec { lora: Some(lora), ..spec }, &f32, &is_adapter).unwrap();
    adapted.set_base_weights(&|info| base.weight(&info.name).map(crate::model::RowSource::whole)).unwrap();
    adapted.initialise_adapters(1).unwrap();
    adapted.set_weight("embedding.token_rows", &base.weight("embedding").unwrap().narrow(0, 20, 3).unwrap()).unwrap();
    train(&mut adapted, TUNED_TOKENS);
    [base, adapted]
}

fn assert_gradients_follow_f32(spec: ModelSpec, compute: &Compute, limits: Limits) {
    let mut wrong = Vec::new();
    for (exact, tokens) in trained_models(spec).into_iter().zip([BASE_TOKENS, TUNED_TOKENS]) {
        let spec = exact.spec();
        let mut rounded = Model::new(spec, compute, &|name| spec.lora.is_none() || is_adapter(name)).unwrap();
        for info in parameter_list(spec) {
            rounded.set_weight(&info.name, &exact.weight(&info.name).unwrap()).unwrap();
        }
        let mut errors = BTreeMap::<String, Vec<f64>>::new();
        for index in 0..BATCHES {
            let batch = counting(&format!("held out {index}"), tokens, &[3, 1, 70, 40]);
            let (expected_loss, expected) = gradients(&exact, &batch, false);
            let (loss, actual) = gradients(&rounded, &batch, false);
            assert!((loss / expected_loss - 1.0).abs() < limits.loss, "{loss} against {expected_loss}");
            for ((name, actual), (_, expected)) in actual.into_iter().zip(&expected) {
                errors.entry(name).or_default().push(relative_error(&actual, expected));
            }
        }
        assert!(errors.len() > 80);
        for (name, mut errors) in errors {
            errors.sort_by(f64::total_cmp);
            println!("{name}: {errors:.3?}");
            let limit = if name.ends_with(".lambda") { limits.lambda } else { limits.gradient };
            // An error of zero would mean that nothing was rounded.
            if !(1e-5..limit).contains(&errors[errors.len() / 2]) || errors.iter().any(|error| !error.is_finite()) {
                wrong.push(format!("{name}: {errors:.3?}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// The plain forms keep activations in bf16, as a card does.
#[test]
fn bf16_gradients_follow_f32() {
    let compute = on_cpu(DType::BF16, Kernels::Candle);
    assert_gradients_follow_f32(ModelSpec::from_toml(EVERY_OPTION).unwrap(), &compute, BF16);
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_bf16_gradients_follow_f32() {
    let device = backend::open_cuda(0).unwrap();
    let compute = Compute { device, joins_in_place: true, ..on_cpu(DType::BF16, Kernels::Fused) };
    assert_gradients_follow_f32(ModelSpec::from_toml(EVERY_OPTION).unwrap(), &compute, BF16);
}

/// Only many tokens and a large vocabulary take the products that absorb a norm and the loss.
#[test]
#[ignore = "needs a Hopper card and --features cuda"]
fn on_cuda_gradients_through_the_products_epilogues_follow_f32() {
    let spec = "model = { width = 64, layers = ['a'], vocab_size = 4104, depth_scale = 'norm', repeat = 2 }
        layer.a = { mixer = { type = 'attention', heads = 1, head_dim = 64 }, mlp = { type = 'swiglu', hidden = 256 } }";
    let spec = ModelSpec::from_toml(spec).unwrap();
    let card = Compute { device: backend::open_cuda(0).unwrap(), ..on_cpu(DType::BF16, Kernels::Fused) };
    let mut batch = counting("epilogues", 50, &[130; 32]);
    batch.targets[100..150].fill(NO_TARGET);
    let (expected_loss, expected) =
        gradients(&shaken(&spec, &on_cpu(DType::F32, Kernels::Fused), &|_| true), &batch, false);
    let ((loss, actual), kernels) =
        profile::record(|| gradients(&shaken(&spec, &card, &|_| true), &batch, false)).unwrap();
    for wanted in ["product_normed_swiglu", "product_exponential"] {
        assert!(kernels.iter().any(|kernel| kernel.name == wanted), "{wanted}");
    }
    assert!((loss / expected_loss - 1.0).abs() < BF16.loss, "{loss} against {expected_loss}");
    for ((name, actual), (_, expected)) in actual.iter().zip(&expected) {
        let error = relative_error(actual, expected);
        assert!(error < BF16.gradient, "{name}: {error}");
    }
}

/// Every expert is active, since rounding would change some of the choices.
fn every_option_with_experts() -> ModelSpec {
    let experts = r#"type = "experts", experts = 3, active = 3, shared_hidden = 16, hidden = 40"#;
    let spec = ModelSpec::from_toml(&EVERY_OPTION.replace(r#"type = "swiglu", hidden = 40"#, experts)).unwrap();
    assert!(spec.layers[0].experts().is_some());
    spec
}

#[test]
fn bf16_gradients_of_experts_follow_f32() {
    assert_gradients_follow_f32(every_option_with_experts(), &on_cpu(DType::BF16, Kernels::Candle), BF16);
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_bf16_gradients_of_experts_follow_f32() {
    let compute = Compute { device: backend::open_cuda(0).unwrap(), ..on_cpu(DType::BF16, Kernels::Fused) };
    assert_gradients_follow_f32(every_option_with_experts(), &compute, BF16);
}

#[test]
fn fp8_gradients_follow_f32() {
    assert_gradients_follow_f32(every_option(), &fp8_on_cpu(), FP8);
}

#[test]
#[ignore = "needs a CUDA card with FP8 and --features cuda"]
fn on_cuda_fp8_gradients_follow_f32() {
    assert_gradients_follow_f32(every_option(), &fp8_on_cuda(), FP8);
}
