//! Muon on chosen gradients against its formula in f64, and the split over ranks. scripts/oracle has PyTorch's side.

use candle_core::{DType, Device};
use hybrid_ops::kernels::Kernels;

use super::*;
use crate::model::tests::{batch, on_cpu, relative_error, shake, shaken};
use crate::model::{Compute, Parameter, Storage};
use crate::random::Random;
use crate::train::config::RunConfig;

/// Square, tall and wide matrices, merged with thin ones and with a frozen one.
const CONFIG: &str = "
    [model]
    width = 20
    layers = ['gdn', 'attention']
    tie_embeddings = false
    [layer.gdn]
    mixer = { type = 'gdn', heads = 2, head_dim = 10 }
    mlp = { type = 'swiglu', hidden = 44 }
    [layer.attention]
    mixer = { type = 'attention', heads = 4, kv_heads = 1, head_dim = 8 }
    mlp = { type = 'swiglu', hidden = 44 }
    [optimizer]
    type = 'muon'
    weight_decay = 0.1
    clip = 1.0
    lr_factors = { 'layers.0.mlp.up' = 3.0 }
";
const FROZEN: &str = "layers.1.mlp.gate";
const LR: f64 = 0.02;

/// Of a parameter, at a step.
type Gradient = fn(&ParameterInfo, u64) -> Tensor;

fn noise(label: &str, shape: &[usize]) -> Tensor {
    let random = Random::new(5, label);
    let values = (0..shape.iter().product::<usize>() as u64).map(|index| f64::from(random.normal_pair(index)[0]));
    Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap()
}

/// Clipped at the first step and not later, so that a missing clip would turn the momentum.
fn full_rank(info: &ParameterInfo, step: u64) -> Tensor {
    (noise(&format!("{} {step}", info.name), &info.shape) * if step == 1 { 1.0 } else { 4e-3 }).unwrap()
}

fn rank_one(info: &ParameterInfo, _: u64) -> Tensor {
    let rows = noise(&info.name, &[info.shape[0], 1]);
    let columns = noise("columns", &[1, info.elements() / info.shape[0]]);
    rows.matmul(&columns).unwrap().reshape(info.shape.as_slice()).unwrap()
}

/// Under the smallest norm, so it is not scaled up to 1.
fn vanishing(info: &ParameterInfo, step: u64) -> Tensor {
    (full_rank(info, 2 * step) * 1e-8).unwrap()
}

fn zero(info: &ParameterInfo, _: u64) -> Tensor {
    Tensor::zeros(info.shape.as_slice(), DType::F64, &Device::Cpu).unwrap()
}

fn norm(tensor: &Tensor) -> f64 {
    tensor.to_dtype(DType::F64).unwrap().sqr().unwrap().sum_all().unwrap().to_scalar::<f64>().unwrap().sqrt()
}

fn optimizer(compute: &Compute) -> Optimizer {
    let model = shaken(&ModelSpec::from_toml(CONFIG).unwrap(), compute, &|name| name != FROZEN);
    let config = RunConfig::from_toml(CONFIG).unwrap().optimizer;
    Optimizer::new(model.into(), &config, Offload::of_state(false), Group::alone().into()).unwrap()
}

fn trained_parameters(model: &Model) -> Vec<ParameterInfo> {
    model.parameters().list.iter().map(|parameter| parameter.info.clone()).filter(|info| info.name != FROZEN).collect()
}

fn with_momentum(optimizer: &Optimizer) -> Vec<String> {
    let names = optimizer.state.shapes().into_iter();
    names.filter_map(|(name, _)| Some(name.strip_prefix("momentum.")?.to_owned())).collect()
}

fn take_step(optimizer: &Optimizer, gradient: Gradient, step: u64) {
    let parameters = optimizer.model.parameters();
    let infos = trained_parameters(&optimizer.model);
    parameters.overwritten.settle().unwrap();
    for info in &infos {
        let place = parameters.named(&info.name).unwrap().within(&parameters.flat.gradients).unwrap();
        backend::assign(&place, &gradient(info, step)).unwrap();
    }
    let compute = optimizer.model.compute();
    optimizer.update(step, LR, &backend::empty(&[infos.len()], compute.wide(), &compute.device).unwrap()).unwrap();
    parameters.overwritten.settle().unwrap();
    assert_eq!(norm(&backend::download(&parameters.flat.gradients).unwrap()), 0.0, "a gradient was left behind");
}

/// The matrix `info` after `steps`, from `weight`, by itself.
fn by_formula(
    model: &Model,
    info: &ParameterInfo,
    mut weight: Tensor,
    gradient: Gradient,
    steps: u64,
) -> candle_core::Result<Tensor> {
    let lr = if info.name == "layers.0.mlp.up" { 3.0 * LR } else { LR };
    let mut momentum = weight.zeros_like()?;
    for step in 1..=steps {
        let squares: f64 = trained_parameters(model).iter().map(|info| norm(&gradient(info, step)).powi(2)).sum();
        let clipped = (gradient(info, step) * (1.0 / (squares.sqrt() + 1e-6)).min(1.0))?;
        momentum = ((momentum * 0.95)? + (&clipped * 0.05)?)?;
        let mut x = ((&momentum * 0.95)? + (&clipped * 0.05)?)?;
        x = (&x / norm(&x).max(1e-7))?;
        for _ in 0..5 {
            let gram = x.matmul(&x.t()?)?;
            x = ((&x * 3.4445)? + ((&gram * -4.775)? + (gram.matmul(&gram)? * 2.0315)?)?.matmul(&x)?)?;
        }
        let size = 0.2 * (info.shape[0].max(info.shape[1]) as f64).sqrt();
        weight = ((weight * (1.0 - lr * 0.1))? - (x * (lr * size))?)?;
    }
    Ok(weight)
}

/// `limit` is on the error of each matrix's change.
fn assert_follows_the_formula(compute: &Compute, gradient: Gradient, limit: f64) {
    const STEPS: u64 = 2;
    let optimizer = optimizer(compute);
    let model = &optimizer.model;
    let weight = |name: &str| model.weight(name).unwrap().to_dtype(DType::F64).unwrap();
    let starts = Vec::from_iter(with_momentum(&optimizer).into_iter().map(|name| (weight(&name), name)));
    let frozen = weight(FROZEN);
    (1..=STEPS).for_each(|step| take_step(&optimizer, gradient, step));
    for (start, name) in starts {
        let info = &model.parameters().named(&name).unwrap().info;
        let expected = by_formula(model, info, start.clone(), gradient, STEPS).unwrap();
        let error = relative_error(&(weight(&name) - &start).unwrap(), &(expected - &start).unwrap());
        assert!(error < limit, "{name}: {error}");
    }
    assert_eq!(relative_error(&weight(FROZEN), &frozen), 0.0);
    let flat = &model.parameters().flat;
    if let Some(rounded) = &flat.rounded_weights {
        let expected = flat.weights.read().unwrap().to_dtype(DType::BF16).unwrap();
        assert_eq!(relative_error(&backend::download(rounded).unwrap(), &expected), 0.0);
    }
}

#[test]
fn muon_takes_the_matrices_of_the_blocks_but_for_thin_ones() {
    let names = with_momentum(&optimizer(&on_cpu(DType::F32, Kernels::Fused)));
    let of_layer = |prefix| Vec::from_iter(names.iter().filter_map(|name| name.strip_prefix(prefix))).join(" ");
    assert_eq!(of_layer("layers.0."), "mixer.q mixer.k mixer.v mixer.z mixer.out mlp.gate mlp.up mlp.down");
    assert_eq!(of_layer("layers.1."), "mixer.q mixer.out mlp.up mlp.down");
    assert_eq!(names.len(), 12);
}

#[test]
fn muon_orthogonalises_each_named_matrix_by_itself() {
    assert_follows_the_formula(&on_cpu(DType::F64, Kernels::Candle), full_rank, 1e-9);
    assert_follows_the_formula(&on_cpu(DType::F32, Kernels::Fused), full_rank, 1e-4);
    assert_follows_the_formula(&on_cpu(DType::BF16, Kernels::Candle), full_rank, 0.05);
}

/// The iterations multiply a singular value near zero by 484, and so the rounding errors of a gradient of rank one.
#[test]
fn muon_takes_gradients_that_are_zero_vanishing_or_of_rank_one() {
    for gradient in [zero, vanishing, rank_one] {
        assert_follows_the_formula(&on_cpu(DType::F32, Kernels::Fused), gradient, 1e-3);
    }
}

fn assert_a_gradient_that_is_not_finite_changes_nothing(compute: &Compute) {
    fn spoilt(info: &ParameterInfo, step: u64) -> Tensor {
        let spoilt_name = if step == 2 { "norm" } else { "layers.0.mlp.down" };
        let factor = if step == 2 { f64::INFINITY } else { f64::NAN };
        (full_rank(info, step) * if info.name == spoilt_name { factor } else { 1.0 }).unwrap()
    }
    let optimizer = optimizer(compute);
    let everything = || -> Vec<Vec<f32>> {
        let weights = optimizer.model.parameters().flat.weights.read().unwrap();
        let tensors = optimizer.state.gather().map(Result::unwrap).chain([weights]);
        tensors.map(|tensor| tensor.flatten_all().unwrap().to_vec1().unwrap()).collect()
    };
    take_step(&optimizer, full_rank, 1);
    let before = everything();
    for step in [2, 3] {
        take_step(&optimizer, spoilt, step);
        assert!(everything() == before, "step {step}");
    }
}

#[test]
fn a_gradient_that_is_not_finite_changes_nothing() {
    assert_a_gradient_that_is_not_finite_changes_nothing(&on_cpu(DType::F32, Kernels::Fused));
}

/// With stretches that cut vectors, that hold one matrix, and that hold everything.
fn assert_offload_changes_no_bit(compute: &Compute) {
    fn spoilt_at_second_step(info: &ParameterInfo, step: u64) -> Tensor {
        (full_rank(info, step) * if step == 2 { f64::NAN } else { 1.0 }).unwrap()
    }
    let everything = |kind: &str, offloads_masters, offload| -> Vec<Vec<f32>> {
        let text = CONFIG.replace("'muon'", kind).replace("heads = 2, head_dim = 10", "heads = 2, head_dim = 24");
        let storage = Storage { offloads_masters, sharding: None };
        let spec = ModelSpec::from_toml(&text).unwrap();
        let mut model = Model::stored(&spec, compute, &|name| name != FROZEN, &storage).unwrap();
        shake(&mut model);
        let config = RunConfig::from_toml(&text).unwrap().optimizer;
        let optimizer = Optimizer::new(model.into(), &config, offload, Group::alone().into()).unwrap();
        let Optimizer { model, state, stages, .. } = &optimizer;
        assert_eq!(stages.is_some(), offload.state);
        assert_eq!(
            model.parameters().flat.weights.tensor().is_none(),
            offloads_masters && compute.dtype == DType::BF16
        );
        take_step(&optimizer, full_rank, 3);
        optimizer.clear_state().unwrap();
        (1..=3).for_each(|step| take_step(&optimizer, spoilt_at_second_step, step));
        let weights = model.parameters().list.iter().map(Parameter::get);
        let tensors =
            state.gather().chain(weights).map(|tensor| tensor.unwrap().flatten_all().unwrap().to_vec1().unwrap());
        // The losses show what the kernels read.
        tensors.chain([model.token_losses(&batch("offload", &[9])).unwrap()]).collect()
    };
    for kind in ["'adamw'", "'muon'"] {
        let plain = everything(kind, false, Offload::of_state(false));
        for (offloads_masters, stretch) in [(true, 128), (false, 1000), (true, STRETCH)] {
            let offloaded = everything(kind, offloads_masters, Offload { state: true, stretch });
            assert!(offloaded == plain, "{kind} in stretches of {stretch}");
        }
    }
}

#[test]
fn offload_changes_no_bit() {
    assert_offload_changes_no_bit(&on_cpu(DType::F32, Kernels::Fused));
    assert_offload_changes_no_bit(&on_cpu(DType::BF16, Kernels::Candle));
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_offload_changes_no_bit() {
    for dtype in [DType::F32, DType::BF16] {
        assert_offload_changes_no_bit(&Compute {
            device: backend::open_cuda(0).unwrap(),
            ..on_cpu(dtype, Kernels::Fused)
        });
    }
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_muon_follows_its_formula() {
    let device = backend::open_cuda(0).unwrap();
    let in_f32 = Compute { device: device.clone(), ..on_cpu(DType::F32, Kernels::Fused) };
    let in_bf16 = Compute { device, ..on_cpu(DType::BF16, Kernels::Fused) };
    for gradient in [full_rank, zero, vanishing, rank_one] {
        assert_follows_the_formula(&in_f32, gradient, 1e-3);
    }
    assert_follows_the_formula(&in_bf16, full_rank, 0.05);
    assert_a_gradient_that_is_not_finite_changes_nothing(&in_bf16);
}

#[test]
#[ignore = "needs the Metal emulator: scripts/check-apple"]
fn emulated_metal_muon_follows_its_formula() {
    crate::model::tests::metal_emulator::emulated(|| {
        assert_follows_the_formula(&on_cpu(DType::F32, Kernels::Fused), full_rank, 1e-4);
    });
}

#[test]
fn ranks_get_even_shares_of_each_method_and_muon_whole_matrices() {
    let optimizer = optimizer(&on_cpu(DType::F32, Kernels::Fused));
    let trained = super::trained_parameters(&optimizer.model, &RunConfig::from_toml(CONFIG).unwrap().optimizer);
    for ranks in [1, 2, 3, 7, 100] {
        let shards = shards::split(&trained, ranks);
        assert!(shards.windows(2).all(|pair| pair[0].range.end <= pair[1].range.start));
        let slices = || shards.iter().flat_map(|shard| shard.slices.iter().map(move |slice| (shard, slice)));
        for (index, parameter @ TrainedParameter { range, .. }) in trained.iter().enumerate() {
            let own = Vec::from_iter(slices().filter(|(_, slice)| slice.parameter == index));
            assert!(own.iter().flat_map(|(_, slice)| slice.range.clone()).eq(range.clone()));
            assert!(parameter.matrix_length().is_none() || own[0].0.range == *range);
        }
        for (is_whole, slack) in [(true, 20 * 44), (false, crate::model::ALIGNMENT)] {
            let mut shares = vec![0; ranks];
            slices()
                .filter(|(_, slice)| trained[slice.parameter].matrix_length().is_some() == is_whole)
                .for_each(|(shard, slice)| shares[shard.rank] += slice.range.len());
            let even = shares.iter().sum::<usize>().div_ceil(ranks);
            assert!(shares.iter().all(|&share| share <= even + slack), "{shares:?}");
        }
    }
}
