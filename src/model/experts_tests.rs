//! Models with experts: their gradients with the balance loss, awkward routers, decoding and adapters.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use hybrid_ops::kernels::Kernels;
use hybrid_ops::{backend, profile};

use super::objective::{CrossEntropy, token_losses};
use super::quantised::as_quantised;
use super::spec::{AdapterSpec, LoraSpec, ModelSpec, Quantization};
use super::tests::{EVERY_OPTION, batch, gradients, noise, on_cpu, relative_error, scalar, shaken};
use super::{Compute, Model, Network, Role, parameter_list};
use crate::data::Batch;
use crate::train::config::RunConfig;
use crate::train::step::Stepper;

const BALANCE_WEIGHT: f64 = 0.3;

/// Dense and expert layers, two of which are pooled if `over` is "model". `mlp` has more keys for these two.
fn spec(over: &str, mlp: &str) -> ModelSpec {
    let balance = format!("balance_loss = {BALANCE_WEIGHT}, balance_over = '{over}'");
    let config = format!(
        "model = {{ width = 32, layers = ['gdn', 'dense', 'post', 'gdn'], depth_scale = 'residual' }}
         [layer.gdn]
         mixer = {{ type = 'gdn', heads = 2, head_dim = 16 }}
         mlp = {{ type = 'experts', {mlp}, {balance} }}
         [layer.dense]
         mixer = {{ type = 'gdn', heads = 2, head_dim = 16 }}
         mlp = {{ type = 'swiglu', hidden = 32 }}
         [layer.post]
         mixer = {{ type = 'attention', heads = 2, head_dim = 16 }}
         mlp = {{ type = 'experts', experts = 3, active = 3, hidden = 32, renormalize = false, {balance} }}
         norm = 'post'"
    );
    ModelSpec::from_toml(&config).unwrap()
}

const ODD: &str = "experts = 7, active = 2, hidden = 13, shared_hidden = 10";
const WHOLE_BLOCKS: &str = "experts = 5, active = 2, hidden = 64, shared_hidden = 32";

fn exact() -> Compute {
    on_cpu(DType::F64, Kernels::Candle)
}

fn fused() -> Compute {
    on_cpu(DType::F32, Kernels::Fused)
}

fn on_cuda(dtype: DType) -> Compute {
    Compute { device: backend::open_cuda(0).unwrap(), ..on_cpu(dtype, Kernels::Fused) }
}

fn metrics(model: &Model, batch: &Batch) -> HashMap<String, Vec<f64>> {
    let losses = backend::empty(&[batch.inputs.len()], model.compute().wide(), &model.compute().device).unwrap();
    let metrics = model.backpropagate(batch, &CrossEntropy { scale: 1.0, z_loss: 0.0 }, 0, &losses, &|_| Ok(()));
    backend::zero(&model.parameters().flat.gradients).unwrap();
    let values = |tensor| backend::download(&tensor).unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap();
    metrics.unwrap().into_iter().map(|(name, tensor)| (name, values(tensor))).collect()
}

#[test]
fn every_gradient_matches_finite_differences_with_the_balance_loss() {
    const STEP: f64 = 1e-6;
    let batch = batch("differences", &[7, 3]);
    for over in ["layer", "model"] {
        let mut model = shaken(&spec(over, ODD), &exact(), &|_| true);
        let all = gradients(&model, &batch, false).1;
        for (name, gradient) in all.into_iter().filter(|(name, _)| name.contains(".mlp")) {
            let weight = model.weight(&name).unwrap();
            let direction = noise("direction", gradient.dims(), DType::F64);
            let [above, below] = [STEP, -STEP].map(|step| {
                model.set_weight(&name, &(&weight + &direction * step).unwrap()).unwrap();
                // The losses are summed, so the balance loss counts once for each target.
                let balance = BALANCE_WEIGHT * batch.inputs.len() as f64 * metrics(&model, &batch)["balance_loss"][0];
                scalar(model.with_head(&batch, |head| token_losses(head, &batch)).unwrap()) + balance
            });
            model.set_weight(&name, &weight).unwrap();
            let size = scalar(gradient.sqr().unwrap()).sqrt();
            let numeric = (above - below) / (2.0 * STEP);
            let analytic = scalar((gradient * direction).unwrap());
            assert!(size > 1e-6, "{name} has no gradient");
            assert!((numeric - analytic).abs() < 1e-5 * size + 1e-7, "{name}: {analytic} against {numeric}");
        }
    }
}

fn assert_gradients_are_plain(spec: &ModelSpec, compute: &Compute, batch: &Batch, limit: f64) {
    let (loss, expected) = gradients(&shaken(spec, &exact(), &|_| true), batch, false);
    let model = shaken(spec, compute, &|_| true);
    let ((fused_loss, fused), kernels) = profile::record(|| gradients(&model, batch, false)).unwrap();
    assert!(kernels.iter().all(|kernel| !kernel.name.starts_with("candle:")), "{kernels:?}");
    assert!((fused_loss / loss - 1.0).abs() < limit);
    let recomputed = gradients(&model, batch, true).1;
    let all = fused.iter().zip(&expected).zip(&recomputed);
    for (((name, fused), (_, expected)), (_, recomputed)) in all.filter(|(((name, _), _), _)| name.contains(".mlp")) {
        assert!(relative_error(fused, expected) < limit, "{name}: {}", relative_error(fused, expected));
        assert_eq!(relative_error(recomputed, fused), 0.0, "{name} changes with recomputation");
    }
}

fn assert_fused_matches_plain(compute: &Compute) {
    assert_gradients_are_plain(&spec("layer", ODD), compute, &batch("fused", &[3, 1, 150]), 1e-4);
    assert_gradients_are_plain(&spec("model", WHOLE_BLOCKS), compute, &batch("fused", &[70]), 1e-4);
    assert_gradients_are_plain(&spec("model", ODD), compute, &batch("one token", &[1]), 1e-4);
}

#[test]
fn fused_kernels_and_recomputation_give_the_plain_gradients() {
    assert_fused_matches_plain(&fused());
}

/// A router of zeros scores all experts alike, so every token goes to the first two.
fn assert_ties_go_to_the_lowest(compute: &Compute) {
    let mut model = shaken(&spec("layer", ODD), compute, &|_| true);
    model.set_weight("layers.0.mlp.router", &Tensor::zeros((7, 32), DType::F32, &Device::Cpu).unwrap()).unwrap();
    let batch = batch("ties", &[40]);
    assert_eq!(metrics(&model, &batch)["layers.0.mlp.load"], [0.5, 0.5, 0.0, 0.0, 0.0, 0.0, 0.0]);
    let all: HashMap<_, _> = gradients(&model, &batch, false).1.into_iter().collect();
    for name in ["gate_up", "down"] {
        let by_expert = all[&format!("layers.0.mlp.experts.{name}")].chunk(7, 0).unwrap();
        let is_zero = by_expert.into_iter().map(|own| scalar(own.abs().unwrap()) == 0.0);
        assert_eq!(Vec::from_iter(is_zero), [false, false, true, true, true, true, true], "{name}");
    }
}

/// Whatever the router then picks, it stays inside its buffers, and the run can see the fault.
fn assert_nan_reaches_the_loss(compute: &Compute) {
    let mut model = shaken(&spec("model", ODD), compute, &|_| true);
    for value in [f32::NAN, f32::INFINITY] {
        let spoilt = Tensor::from_iter((0..7 * 32).map(|index| if index == 170 { value } else { 0.0 }), &Device::Cpu);
        model.set_weight("layers.0.mlp.router", &spoilt.unwrap().reshape((7, 32)).unwrap()).unwrap();
        assert!(gradients(&model, &batch("spoilt", &[40]), false).0.is_nan());
    }
}

#[test]
fn equal_scores_go_to_the_lowest_experts_and_the_others_get_no_gradient() {
    [exact(), fused()].iter().for_each(assert_ties_go_to_the_lowest);
}

#[test]
fn a_router_that_is_not_finite_gives_a_loss_that_is_not() {
    [exact(), fused()].iter().for_each(assert_nan_reaches_the_loss);
}

#[test]
fn an_even_router_gives_a_balance_loss_of_the_active_experts() {
    for over in ["layer", "model"] {
        let mut model = shaken(&spec(over, ODD), &exact(), &|_| true);
        for info in parameter_list(model.spec()).iter().filter(|info| info.name.ends_with(".router")) {
            model.set_weight(&info.name, &model.weight(&info.name).unwrap().zeros_like().unwrap()).unwrap();
        }
        let balance = metrics(&model, &batch("even", &[9]))["balance_loss"][0];
        assert!((balance - (2.0 + 3.0 + 2.0) / 3.0).abs() < 1e-12, "{balance}");
    }
}

#[test]
fn a_tokens_route_does_not_depend_on_its_batch() {
    let model = shaken(&spec("layer", ODD), &fused(), &|_| true);
    let whole = batch("split", &[30, 10]);
    let part = |tokens: std::ops::Range<usize>| Batch {
        inputs: whole.inputs[tokens.clone()].to_vec(),
        targets: whole.targets[tokens.clone()].to_vec(),
        lengths: vec![tokens.len()],
    };
    let [all, first, second] = [&whole, &part(0..30), &part(30..40)].map(|batch| metrics(&model, batch));
    let name = "layers.3.mlp.load";
    for ((all, first), second) in all[name].iter().zip(&first[name]).zip(&second[name]) {
        assert!((0.75 * first + 0.25 * second - all).abs() < 1e-6);
    }
}

/// Steps of one, two and no micro-batches, and one in which most experts are unused, against gradients that are
/// computed apart. With a beta of 0, the first moments are the gradients.
fn assert_steps_see_their_own_gradients(compute: &Compute) {
    let spec = spec("layer", WHOLE_BLOCKS);
    let config = RunConfig::from_toml(&format!("{EVERY_OPTION}\n[optimizer]\nbetas = [0, 0.9]\nclip = 0")).unwrap();
    let apart = shaken(&spec, compute, &|_| true);
    let mut stepper = Stepper::of_next_tokens(shaken(&spec, compute, &|_| true), &config);
    let steps: [&[usize]; 6] = [&[40], &[30], &[20, 25], &[1], &[], &[35]];
    for (step, lengths) in (1..).zip(steps) {
        let batches = Vec::from_iter(lengths.iter().map(|&length| batch("steps", &[length])));
        let outcome = stepper.step(&batches, step, 0.0).unwrap().wait().unwrap();
        let mut sums = HashMap::<String, Tensor>::new();
        for (name, gradient) in batches.iter().flat_map(|batch| gradients(&apart, batch, false).1) {
            let term = (gradient / lengths.iter().sum::<usize>() as f64).unwrap();
            sums.insert(name.clone(), sums.get(&name).map_or(term.clone(), |sum| (sum + term).unwrap()));
        }
        let norm = |prefix: &str| {
            let own = sums.iter().filter(|(name, _)| name.starts_with(prefix));
            own.map(|(_, sum)| scalar(sum.sqr().unwrap())).sum::<f64>().sqrt()
        };
        for (found, prefix) in [(outcome.grad_norm, ""), (outcome.layer_grad_norms[2], "layers.2.")] {
            assert!((found - norm(prefix)).abs() <= 1e-4 * found, "step {step}: {found} against {}", norm(prefix));
        }
        let state = stepper.optimizer_state();
        for ((name, _), moment) in state.shapes().into_iter().zip(state.gather()) {
            let expected = name.strip_prefix("first_moment.").and_then(|name| sums.get(name));
            if let Some(expected) = expected.filter(|_| name.contains(".experts.")) {
                assert!(relative_error(&moment.unwrap(), expected) < 1e-4, "step {step}: {name}");
            }
        }
    }
}

#[test]
fn no_step_sees_the_gradients_of_the_one_before() {
    assert_steps_see_their_own_gradients(&fused());
}

/// After prompts of several lengths, alone and together.
fn decoded_logits(model: &Model) -> Tensor {
    let mut decoder = model.decoder(2).unwrap();
    let on_host = |logits: crate::error::Result<Tensor>| super::pass::on_host(&logits.unwrap()).unwrap();
    let mut logits = vec![on_host(decoder.read(0, &[5; 40])), on_host(decoder.read(1, &[8]))];
    logits.push(on_host(decoder.step(&[(0, 9), (1, 4)])));
    logits.extend((0..4).map(|token| on_host(decoder.step(&[(1, token)]))));
    Tensor::cat(&logits, 0).unwrap()
}

fn assert_decoding_matches_training(compute: &Compute) {
    let model = shaken(&spec("layer", ODD), compute, &|_| false);
    let first = model.logits(&[&[5; 40][..], &[9]].concat()).unwrap();
    let second = model.logits(&[8, 4, 0, 1, 2, 3]).unwrap();
    let rows = [(&first, 39), (&second, 0), (&first, 40)].into_iter().chain((1..6).map(|row| (&second, row)));
    let expected = Tensor::stack(&Vec::from_iter(rows.map(|(all, row)| all.get(row).unwrap())), 0).unwrap();
    assert!(relative_error(&decoded_logits(&model), &expected) < 1e-4);
}

#[test]
fn decoding_gives_the_logits_of_training() {
    assert_decoding_matches_training(&fused());
}

fn assert_adapters_act_as_merged(compute: &Compute) {
    const LIMIT: f64 = 2e-4;
    let base = spec("model", WHOLE_BLOCKS);
    let batch = batch("adapters", &[5, 80]);
    let adapter = |(name, rank): (&str, usize)| AdapterSpec { parts: vec![format!("layers.{name}")], rank, alpha: 6.0 };
    let adapted = [("0.mlp.experts.gate_up", 4), ("0.mlp.experts.down", 3), ("2.mlp.experts.down", 16)];
    let adapters = Vec::from_iter(adapted.into_iter().chain([("3.mlp.shared.down", 2)]).map(adapter));
    for quantize in [None, Some(Quantization::Q4)] {
        let lora = LoraSpec { adapters: adapters.clone(), rslora: false, tokens: Vec::new(), dropout: 0.0, quantize };
        let mut merged = shaken(&base, &fused(), &|_| true);
        let spec = ModelSpec { lora: Some(lora.clone()), ..base.clone() };
        let mut model = shaken(&spec, compute, &AdapterSpec::is_name);
        model.set_base_weights(&|info| merged.weight(&info.name).map(crate::model::RowSource::whole)).unwrap();
        for info in parameter_list(&base).iter().filter(|info| info.role == Role::Projection) {
            let weight = merged.weight(&info.name).unwrap();
            let weight = quantize.map_or(weight.clone(), |format| as_quantised(&weight, format).unwrap());
            merged.set_weight(&info.name, &weight).unwrap();
        }
        // Each as `[experts, rows, columns]`.
        let factors = |adapter: &AdapterSpec| {
            let [a, b] = adapter.names().map(|name| model.weight(&name).unwrap());
            let experts = a.dim(0).unwrap() / adapter.rank;
            [a, b].map(|factor| factor.reshape((experts, (), factor.dim(1).unwrap())).unwrap())
        };
        for adapter in &adapters {
            let [a, b] = factors(adapter);
            let term = b.matmul(&a).unwrap().flatten_to(1).unwrap() * lora.scale(adapter);
            let weight = (merged.weight(&adapter.parts[0]).unwrap() + term).unwrap();
            merged.set_weight(&adapter.parts[0], &weight).unwrap();
        }

        let (expected_loss, whole) = gradients(&merged, &batch, false);
        let whole: HashMap<_, _> = whole.into_iter().collect();
        for recompute in [false, true] {
            let (loss, own) = gradients(&model, &batch, recompute);
            let own: HashMap<_, _> = own.into_iter().collect();
            assert!((loss / expected_loss - 1.0).abs() < LIMIT && own.len() == 2 * adapters.len());
            for adapter in &adapters {
                let [a, b] = factors(adapter).map(|factor| factor.t().unwrap());
                let d_matrix = (&whole[&adapter.parts[0]] * lora.scale(adapter)).unwrap();
                let d_matrix = d_matrix.reshape((a.dim(0).unwrap(), (), a.dim(1).unwrap())).unwrap();
                for (name, expected) in adapter.names().into_iter().zip([b.matmul(&d_matrix), d_matrix.matmul(&a)]) {
                    let error = relative_error(&own[&name], &expected.unwrap().flatten_to(1).unwrap());
                    assert!(error < LIMIT, "{name}: {error}");
                }
            }
        }
        assert!(relative_error(&decoded_logits(&model), &decoded_logits(&merged)) < LIMIT);
    }
}

#[test]
fn adapters_on_experts_act_as_merged_on_exact_and_quantised_bases() {
    assert_adapters_act_as_merged(&fused());
}

#[test]
fn only_active_experts_count_as_work() {
    let flops = |mlp| Network::new(&spec("layer", mlp)).flops_per_token(64, &|_| true);
    let more_experts = flops("experts = 9, active = 2, hidden = 8") - flops("experts = 8, active = 2, hidden = 8");
    let more_active = flops("experts = 8, active = 3, hidden = 8") - flops("experts = 8, active = 2, hidden = 8");
    // In each of two layers: a row of the router, and an expert's three matrices.
    assert_eq!([more_experts, more_active], [2.0 * 6.0 * 32.0, 2.0 * 6.0 * 3.0 * 8.0 * 32.0]);
}

#[test]
fn one_active_expert_is_not_renormalised_unless_asked() {
    let renormalizes = |mlp| spec("layer", mlp).layers[0].mlp.as_ref().unwrap().experts().unwrap().renormalize;
    assert!(
        renormalizes("experts = 4, active = 2, hidden = 8") && !renormalizes("experts = 4, active = 1, hidden = 8")
    );
    assert!(renormalizes("experts = 4, active = 1, hidden = 8, renormalize = true"));
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_fused_kernels_give_the_plain_gradients() {
    assert_fused_matches_plain(&on_cuda(DType::F32));
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_decoding_gives_the_logits_of_training() {
    assert_decoding_matches_training(&on_cuda(DType::F32));
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_adapters_on_experts_act_as_merged() {
    assert_adapters_act_as_merged(&on_cuda(DType::F32));
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_no_step_sees_the_gradients_of_the_one_before() {
    assert_steps_see_their_own_gradients(&on_cuda(DType::F32));
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_ties_and_faults_are_as_on_the_cpu() {
    for compute in [DType::F32, DType::BF16].map(on_cuda) {
        assert_ties_go_to_the_lowest(&compute);
        assert_nan_reaches_the_loss(&compute);
    }
}

/// With every expert active, since rounding would change some of the choices.
#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_bf16_gradients_are_near_the_exact_ones() {
    let spec = spec("layer", "experts = 4, active = 4, hidden = 64, shared_hidden = 32");
    // At the default, the norm of a GDN head whose output is near zero turns bf16's rounding into errors of a tenth.
    let spec = ModelSpec { norm_eps: 1e-2, ..spec };
    assert_gradients_are_plain(&spec, &on_cuda(DType::BF16), &batch("bf16", &[300]), 0.03);
}

#[test]
#[ignore = "needs the Metal emulator: scripts/check-apple"]
fn emulated_metal_experts_take_the_plain_forms() {
    let batch = batch("metal", &[20]);
    let run = || gradients(&shaken(&spec("layer", ODD), &fused(), &|_| true), &batch, false).1;
    let expected = run();
    super::tests::metal_emulator::emulated(|| {
        for ((name, actual), (_, expected)) in run().iter().zip(&expected) {
            assert!(relative_error(actual, expected) < 2e-4, "{name}");
        }
    });
}
