//! Whole models: the backward pass against finite differences, and fused against plain.

use candle_core::{DType, Device, Tensor};
use hybrid_ops::kernels::Kernels;
use hybrid_ops::{Documents, backend, profile};

use super::objective::CrossEntropy;
use super::parameters::Parameters;
use super::*;
use crate::data::Batch;
use crate::model::spec::{LoraSpec, ModelSpec};
use crate::random::Random;

/// Every layer option, each at least once, at sizes that are not round.
pub(crate) const EVERY_OPTION: &str = include_str!("../../tests/every-option.toml");

const SUMMED_LOSS: CrossEntropy = CrossEntropy { scale: 1.0, z_loss: 0.0 };

pub(crate) fn on_cpu(dtype: DType, kernels: Kernels) -> Compute {
    Compute { device: Device::Cpu, dtype, round_products: false, fp8: false, joins_in_place: false, kernels }
}

/// Both depth scalings and neither, with tied and separate embeddings.
pub(super) fn specs() -> [ModelSpec; 3] {
    use crate::model::spec::DepthScale;
    let spec = ModelSpec::from_toml(EVERY_OPTION).unwrap();
    [(DepthScale::None, true), (DepthScale::Norm, false), (DepthScale::Residual, true)]
        .map(|(depth_scale, tie_embeddings)| ModelSpec { depth_scale, tie_embeddings, ..spec.clone() })
}

pub(super) fn noise(label: &str, shape: &[usize], dtype: DType) -> Tensor {
    let values = (0..shape.iter().product::<usize>() as u64).map(|index| Random::new(3, label).normal_pair(index)[0]);
    Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap().to_dtype(dtype).unwrap()
}

/// Every parameter is moved off its initial value, where some gradients vanish or hide a mix-up.
pub(crate) fn shaken(spec: &ModelSpec, compute: &Compute, trainable: &dyn Fn(&str) -> bool) -> Model {
    let mut model = Model::new(spec, compute, trainable).unwrap();
    shake(&mut model);
    model
}

pub(crate) fn shake(model: &mut Model) {
    for info in parameter_list(model.spec()) {
        let drawn = RowSource::drawn(&info, 1).all(&Device::Cpu).unwrap().to_dtype(model.compute().wide()).unwrap();
        let moved = drawn + noise(&info.name, &info.shape, model.compute().wide()) * 0.1;
        model.set_weight(&info.name, &moved.unwrap()).unwrap();
    }
}

/// With that block's first norm doubled after the embedding has run.
pub(crate) fn output_of_first_block_after_change(mut model: Model) -> Vec<Vec<f32>> {
    let x = model.network.embedding.embed(&model.pass(&[3]).unwrap(), &[1, 2, 3]).unwrap();
    model.set_weight("layers.0.mixer_norm", &(x.get(0).unwrap().ones_like().unwrap() * 2.0).unwrap()).unwrap();
    let output = model.network.blocks[0].branches[0].output(&model.pass(&[3]).unwrap(), x.into()).unwrap();
    output.values.to_vec2().unwrap()
}

pub(crate) fn batch(label: &str, lengths: &[usize]) -> Batch {
    let mut batch = Batch::default();
    for (piece, &length) in lengths.iter().enumerate() {
        let random = Random::new(piece as u64, label);
        batch.push_piece(&(0..=length as u64).map(|index| (random.u64(index) % 50) as u32).collect::<Vec<_>>());
    }
    batch
}

pub(super) fn scalar(tensor: Tensor) -> f64 {
    tensor.to_dtype(DType::F64).unwrap().sum_all().unwrap().to_scalar().unwrap()
}

pub(crate) fn relative_error(actual: &Tensor, expected: &Tensor) -> f64 {
    let [actual, expected] = [actual, expected].map(|tensor| tensor.to_dtype(DType::F64).unwrap());
    (scalar((actual - &expected).unwrap().sqr().unwrap()) / scalar(expected.sqr().unwrap())).sqrt()
}

/// The summed loss and each trainable parameter's gradient. Leaves the gradients at zero.
pub(crate) fn gradients(model: &Model, batch: &Batch, recompute: bool) -> (f64, Vec<(String, Tensor)>) {
    gradients_recomputing(model, batch, if recompute { usize::MAX } else { 0 })
}

pub(super) fn gradients_recomputing(model: &Model, batch: &Batch, recomputed: usize) -> (f64, Vec<(String, Tensor)>) {
    let losses = backend::empty(&[batch.inputs.len()], model.compute().wide(), &model.compute().device).unwrap();
    model.backpropagate(batch, &SUMMED_LOSS, recomputed, &losses, &|_| Ok(())).unwrap();
    let Parameters { list, flat, .. } = model.parameters();
    let of = |parameter: &parameters::Parameter| backend::download(&parameter.within(&flat.gradients).ok()?).ok();
    let gradients = list.iter().filter_map(|parameter| Some((parameter.info.name.clone(), of(parameter)?))).collect();
    backend::zero(&flat.gradients).unwrap();
    (scalar(backend::download(&losses).unwrap()), gradients)
}

#[test]
fn every_gradient_matches_finite_differences() {
    const STEP: f64 = 1e-6;
    let batch = batch("differences", &[7, 3]);
    for spec in specs() {
        let mut model = shaken(&spec, &on_cpu(DType::F64, Kernels::Candle), &|_| true);
        for (name, gradient) in gradients(&model, &batch, false).1 {
            let weight = model.weight(&name).unwrap();
            let direction = noise("direction", gradient.dims(), DType::F64);
            let [above, below, near_above, near_below, _] = [STEP, -STEP, STEP / 2.0, -STEP / 2.0, 0.0].map(|step| {
                model.set_weight(&name, &(&weight + &direction * step).unwrap()).unwrap();
                scalar(model.with_head(&batch, |head| objective::token_losses(head, &batch)).unwrap())
            });
            let size = scalar(gradient.sqr().unwrap()).sqrt();
            // Fourth order: a head's norm curves sharply where its input is small.
            let numeric = (8.0 * (near_above - near_below) - (above - below)) / (6.0 * STEP);
            let analytic = scalar((gradient * direction).unwrap());
            assert!(size > 1e-6, "{name} has no gradient");
            assert!((numeric - analytic).abs() < 1e-5 * size + 1e-7, "{name}: {analytic} against {numeric}");
        }
    }
}

fn assert_fused_matches_plain(compute: &Compute, limit: f64) {
    let batch = batch("fused", &[3, 1, 70, 33]);
    for spec in specs() {
        let (loss, expected) =
            gradients(&shaken(&spec, &on_cpu(DType::F64, Kernels::Candle), &|_| true), &batch, false);
        let model = shaken(&spec, compute, &|_| true);
        let ((fused_loss, fused), kernels) = profile::record(|| gradients(&model, &batch, false)).unwrap();
        assert!(kernels.len() > 15 && kernels.iter().all(|kernel| !kernel.name.starts_with("candle:")), "{kernels:?}");
        assert!((fused_loss / loss - 1.0).abs() < limit);
        let recomputed = gradients(&model, &batch, true).1;
        for (((name, fused), (_, expected)), (_, recomputed)) in fused.iter().zip(&expected).zip(&recomputed) {
            assert!(relative_error(fused, expected) < limit, "{name}: {}", relative_error(fused, expected));
            assert_eq!(relative_error(recomputed, fused), 0.0, "{name} changes with recomputation");
        }
    }
}

#[test]
fn fused_kernels_and_recomputation_give_the_plain_gradients() {
    assert_fused_matches_plain(&on_cpu(DType::F32, Kernels::Fused), 1e-4);
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_fused_kernels_give_the_plain_gradients() {
    let compute = Compute { device: backend::open_cuda(0).unwrap(), ..on_cpu(DType::F32, Kernels::Fused) };
    assert_fused_matches_plain(&compute, 1e-4);
}

#[test]
fn packed_documents_do_not_see_each_other() {
    let model = shaken(&specs()[0], &on_cpu(DType::F32, Kernels::Fused), &|_| false);
    let packed = batch("packed", &[3, 1, 70]);
    let together = model.token_losses(&packed).unwrap();
    for own in Documents::from_lengths(&packed.lengths).unwrap().ranges() {
        let inputs = packed.inputs[own.clone()].to_vec();
        let targets = packed.targets[own.clone()].to_vec();
        let alone = model.token_losses(&Batch { inputs, targets, lengths: vec![own.len()] }).unwrap();
        assert!(alone.iter().zip(&together[own]).all(|(a, b)| (a - b).abs() < 1e-4));
    }
}

#[test]
fn freezing_some_parameters_leaves_the_gradients_of_the_others() {
    let spec = &specs()[1];
    let compute = on_cpu(DType::F32, Kernels::Fused);
    let batch = batch("frozen", &[20]);
    let all = gradients(&shaken(spec, &compute, &|_| true), &batch, false).1;
    // Parts of merged matrices, and nothing in the two lowest blocks.
    let trainable = |name: &str| {
        !(name.starts_with("layers.0") || name.starts_with("layers.1")) && name.ends_with(['q', 'v', 'z', 'p'])
    };
    let some = gradients(&shaken(spec, &compute, &trainable), &batch, false).1;
    let expected: Vec<_> = all.iter().filter(|(name, _)| trainable(name)).collect();
    assert!(some.len() > 10 && some.len() == expected.len());
    for ((name, gradient), (_, expected)) in some.iter().zip(expected) {
        assert!(relative_error(gradient, expected) < 1e-5, "{name}");
    }
}

fn assert_token_rows_act_as_rows_of_the_tables(compute: &Compute, limit: f64) {
    // Apart, consecutive and out of order. 256 is neither an input nor a target.
    let tokens = vec![7, 8, 9, 256, 0, 31];
    let picks = Tensor::new(tokens.as_slice(), &Device::Cpu).unwrap();
    let lora = LoraSpec { adapters: Vec::new(), tokens, rslora: false, dropout: 0.0, quantize: None };
    for spec in &specs()[..2] {
        let whole = shaken(spec, compute, &|_| true);
        let spec = ModelSpec { lora: Some(lora.clone()), ..spec.clone() };
        let mut adapted = shaken(&spec, compute, &|name| name.ends_with(".token_rows"));
        adapted.set_base_weights(&|info| whole.weight(&info.name).map(crate::model::RowSource::whole)).unwrap();
        let tables = &TOKEN_TABLES[..if spec.tie_embeddings { 1 } else { 2 }];
        for table in tables {
            let values = whole.weight(table).unwrap();
            let rows = values.index_select(&picks, 0).unwrap();
            adapted.set_weight(table, &values.index_add(&picks, &rows, 0).unwrap()).unwrap();
            adapted.set_weight(&token_rows_name(table), &rows).unwrap();
        }
        // The second has none of the tokens as an input.
        for batch in [batch("rows", &[90, 40]), Batch { inputs: vec![1, 2], targets: vec![2, 8], lengths: vec![2] }] {
            let (expected_loss, expected) = gradients(&whole, &batch, false);
            let (loss, actual) = gradients(&adapted, &batch, false);
            assert!((loss / expected_loss - 1.0).abs() < limit && actual.len() == tables.len());
            for (table, (name, actual)) in tables.iter().zip(actual) {
                let expected =
                    expected.iter().find(|(own, _)| own == table).unwrap().1.index_select(&picks, 0).unwrap();
                let distance = scalar((actual - &expected).unwrap().sqr().unwrap());
                assert!(distance <= limit * limit * scalar(expected.sqr().unwrap()), "{name}");
            }
        }
    }
}

#[test]
fn token_rows_act_as_rows_of_the_tables() {
    assert_token_rows_act_as_rows_of_the_tables(&on_cpu(DType::F32, Kernels::Fused), 1e-5);
    assert_token_rows_act_as_rows_of_the_tables(&on_cpu(DType::BF16, Kernels::Candle), 1e-2);
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_token_rows_act_as_rows_of_the_tables() {
    for (dtype, limit) in [(DType::F32, 1e-4), (DType::BF16, 1e-2)] {
        let compute = Compute { device: backend::open_cuda(0).unwrap(), ..on_cpu(dtype, Kernels::Fused) };
        assert_token_rows_act_as_rows_of_the_tables(&compute, limit);
    }
}

#[test]
fn initial_values_follow_their_distributions() {
    let mut model = Model::new(&specs()[0], &on_cpu(DType::F32, Kernels::Fused), &|_| true).unwrap();
    model.initialise(5).unwrap();
    let values = |name| model.weight(name).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap();
    let embedding = values("embedding");
    let deviation = (embedding.iter().map(|x| x * x).sum::<f32>() / embedding.len() as f32).sqrt();
    assert!((deviation - 0.02).abs() < 1e-3);
    assert!(values("layers.0.mixer.a_log").iter().all(|x| (1.0..=16.0).contains(&x.exp())));
    assert!(values("layers.0.mixer.dt_bias").iter().all(|x| (0.001..=0.1).contains(&x.exp().ln_1p())));
    assert!(values("layers.0.mixer.conv").iter().all(|x| x.abs() <= 0.5));
    assert!(values("norm").iter().all(|&x| x == 1.0));
}

#[test]
#[cfg(feature = "metal")]
#[ignore = "needs a Mac's GPU"]
fn on_metal_gradients_and_decoding_match() {
    let compute = Compute { device: backend::open_metal().unwrap(), ..on_cpu(DType::F32, Kernels::Fused) };
    assert_fused_matches_plain(&compute, 1e-4);
    decoder_tests::assert_decoding_matches_training(&compute);
}

#[path = "../../custom_ops/tests/metal/emulator.rs"]
pub(crate) mod metal_emulator;

#[test]
#[ignore = "needs the Metal emulator: scripts/check-apple"]
fn emulated_metal_model_gives_the_plain_gradients() {
    metal_emulator::emulated(|| assert_fused_matches_plain(&on_cpu(DType::F32, Kernels::Fused), 1e-4));
}
