//! Models with adapters, against the plain model with the adapters merged in.

use candle_core::DType;
use hybrid_ops::backend;
use hybrid_ops::kernels::Kernels;
use serde_json::json;

use super::*;
use crate::data::Batch;
use crate::interop::Layout;
use crate::model::spec::{AdapterSpec, DepthScale, Quantization};
use crate::model::tests::{EVERY_OPTION, batch, gradients, on_cpu, relative_error, shaken};
use crate::model::{Compute, Model};
use crate::random::Random;

/// Its rows can be quantised.
const WHOLE_BLOCKS: &str = "
    [model]
    width = 32
    layers = ['gdn', 'attn']
    [layer.gdn]
    mixer = { type = 'gdn', heads = 1, head_dim = 16, value_heads = 2 }
    mlp = { type = 'swiglu', hidden = 64 }
    [layer.attn]
    mixer = { type = 'attention', heads = 2, head_dim = 16, output_gate = true, qk_norm = true }
    mlp = { type = 'swiglu', hidden = 64 }";

fn is_adapter(name: &str) -> bool {
    name.contains(".lora_")
}

fn adapted(spec: &ModelSpec, compute: &Compute) -> Model {
    let model = shaken(spec, compute, &is_adapter);
    model.draw_dropout_from(Random::new(1, "a step"));
    model
}

fn with_adapters(
    spec: &ModelSpec,
    adapters: Vec<AdapterSpec>,
    dropout: f64,
    quantize: Option<Quantization>,
) -> ModelSpec {
    ModelSpec {
        lora: Some(LoraSpec { adapters, tokens: Vec::new(), rslora: quantize.is_some(), dropout, quantize }),
        ..spec.clone()
    }
}

fn on_everything(text: &str, dropout: f64, quantize: Option<Quantization>) -> ModelSpec {
    let spec = ModelSpec { depth_scale: DepthScale::Residual, ..ModelSpec::from_toml(text).unwrap() };
    with_adapters(&spec, new_adapters(&spec, &Layout::new(&spec, None), None, 3, 5.0).unwrap(), dropout, quantize)
}

/// Adapters on parts that are neighbours, apart and out of order, with others left out, and none in the lowest layer.
fn on_some_parts() -> ModelSpec {
    let adapter = |layer: &str, parts: &[&str], rank| {
        let parts = parts.iter().map(|part| format!("layers.{layer}.{part}")).collect();
        AdapterSpec { parts, rank, alpha: 4.0 }
    };
    let adapters = vec![
        adapter("2.mixer", &["q", "gate"], 2),
        adapter("2.mixer", &["v"], 8),
        adapter("3.mlp", &["up"], 1),
        adapter("4.mixer.1", &["b", "a"], 3),
        adapter("4.mixer.1", &["q", "k", "v"], 4),
        adapter("5.mixer", &["out"], 2),
    ];
    with_adapters(&ModelSpec::from_toml(EVERY_OPTION).unwrap(), adapters, 0.0, None)
}

fn specs() -> [ModelSpec; 5] {
    let quantised = |format| on_everything(WHOLE_BLOCKS, 0.0, Some(format));
    let wider = WHOLE_BLOCKS.replace("width = 32", "width = 64").replace("head_dim = 16", "head_dim = 32");
    let trellis = on_everything(&wider, 0.0, Some(Quantization::Trellis));
    [
        on_everything(EVERY_OPTION, 0.0, None),
        on_some_parts(),
        quantised(Quantization::Q8),
        quantised(Quantization::Q4),
        trellis,
    ]
}

/// With `W + s B A` in place of W, the chain rule gives `dA = s B' dW` and `dB = s dW A'`.
fn assert_adapters_act_as_merged(compute: &Compute, limit: f64) {
    let cpu = on_cpu(DType::F32, Kernels::Fused);
    // Adapters are joined to the base's product only for enough tokens: here never, in some projections, and in all.
    let batches = [&[3, 1, 20][..], &[3, 1, 70], &[3, 1, 70, 60]].map(|lengths| batch("adapted", lengths));
    for (spec, batch) in specs().into_iter().flat_map(|spec| batches.each_ref().map(|batch| (spec.clone(), batch))) {
        let (mut model, plain) = (adapted(&spec, compute), ModelSpec { lora: None, ..spec.clone() });
        let adapter = Adapter::new(&plain, spec.lora.clone().unwrap(), &|name| model.weight(name)).unwrap();
        let mut merged = shaken(&plain, &cpu, &|_| true);
        for info in parameter_list(&plain) {
            // Both start from the same values: `shaken` would quantise the base twice.
            let base = merged.weight(&info.name).unwrap();
            model.set_weight(&info.name, &base).unwrap();
            let base = match adapter.spec.quantize.filter(|_| info.role == Role::Projection) {
                Some(format) => crate::model::quantised::as_quantised(&base, format).unwrap(),
                None => base,
            };
            merged.set_weight(&info.name, &adapter.merge(&info.name, base).unwrap()).unwrap();
        }
        let (expected_loss, whole) = gradients(&merged, batch, false);
        let whole: HashMap<_, _> = whole.into_iter().collect();
        for recompute in [false, true] {
            let (loss, own) = gradients(&model, batch, recompute);
            assert!((loss / expected_loss - 1.0).abs() < limit, "{loss} against {expected_loss}");
            let own: HashMap<_, _> = own.into_iter().collect();
            assert_eq!(own.len(), 2 * adapter.spec.adapters.len());
            for one in &adapter.spec.adapters {
                let d_matrix = Tensor::cat(&one.parts.iter().map(|part| &whole[part]).collect::<Vec<_>>(), 0).unwrap();
                let d_matrix = (d_matrix * adapter.spec.scale(one)).unwrap();
                let [a, b] = one.names().map(|name| adapter.tensors[&name].t().unwrap());
                for (name, expected) in one.names().into_iter().zip([b.matmul(&d_matrix), d_matrix.matmul(&a)]) {
                    let error = relative_error(&own[&name], &expected.unwrap());
                    assert!(error < limit, "{name}: {error}");
                }
            }
        }
        let logits = |model: &Model| {
            let mut decoder = model.decoder(2).unwrap();
            let mut logits = vec![decoder.read(0, &[5, 6, 7]).unwrap(), decoder.read(1, &[8]).unwrap()];
            // On CUDA, the last ones are replayed.
            let mut step = |token| backend::download(&decoder.step(&[(0, token), (1, 4)]).unwrap()).unwrap();
            logits.iter_mut().for_each(|logits| *logits = backend::download(logits).unwrap());
            logits.extend((9..14).map(&mut step));
            Tensor::cat(&logits, 0).unwrap()
        };
        assert!(relative_error(&logits(&model), &logits(&merged)) < limit);
    }
}

#[test]
fn adapters_give_the_losses_gradients_and_logits_of_the_merged_model() {
    assert_adapters_act_as_merged(&on_cpu(DType::F32, Kernels::Fused), 2e-4);
}

#[test]
fn adapters_that_lie_beside_their_base_act_as_merged() {
    assert_adapters_act_as_merged(&Compute { joins_in_place: true, ..on_cpu(DType::F32, Kernels::Fused) }, 2e-4);
}

/// The copies beside the base must follow every change of the adapters. Gives the largest error against a model without.
fn error_of_joining_in_place(compute: &Compute, rank: usize) -> f64 {
    let spec = ModelSpec::from_toml(WHOLE_BLOCKS).unwrap();
    let adapters = new_adapters(&spec, &Layout::new(&spec, None), None, rank, 5.0).unwrap();
    let spec = with_adapters(&spec, adapters, 0.0, None);
    let batch = batch("joined", &[3, 1, 20]);
    let mut joined = adapted(&spec, &Compute { joins_in_place: true, ..compute.clone() });
    let mut apart = adapted(&spec, &on_cpu(DType::F32, Kernels::Fused));
    gradients(&joined, &batch, false);
    for info in parameter_list(&spec) {
        let value = (joined.weight(&info.name).unwrap() * if is_adapter(&info.name) { -0.5 } else { 1.0 }).unwrap();
        joined.set_weight(&info.name, &value).unwrap();
        apart.set_weight(&info.name, &value).unwrap();
    }
    let [own, expected] = [&joined, &apart].map(|model| gradients(model, &batch, false).1);
    assert!(expected.len() > 20);
    own.iter().zip(&expected).map(|((_, own), (_, expected))| relative_error(own, expected)).fold(0.0, f64::max)
}

#[test]
fn the_copies_beside_the_base_follow_the_adapters() {
    let error = error_of_joining_in_place(&on_cpu(DType::F32, Kernels::Fused), 3);
    assert!(error < 2e-4, "{error}");
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_the_copies_beside_the_base_follow_the_adapters() {
    let device = backend::open_cuda(0).unwrap();
    for (dtype, rank, limit) in [(DType::F32, 3, 2e-4), (DType::BF16, 4, 0.1), (DType::BF16, 16, 0.1)] {
        let compute = Compute { device: device.clone(), ..on_cpu(dtype, Kernels::Fused) };
        let error = error_of_joining_in_place(&compute, rank);
        assert!(error < limit, "{dtype:?}, rank {rank}: {error}");
    }
}

#[test]
#[ignore = "needs a CUDA card and --features cuda"]
fn on_cuda_adapters_act_as_merged() {
    let compute = Compute { device: backend::open_cuda(0).unwrap(), ..on_cpu(DType::F32, Kernels::Fused) };
    assert_adapters_act_as_merged(&compute, 2e-4);
    assert_adapters_act_as_merged(&Compute { joins_in_place: true, ..compute }, 2e-4);
}

#[test]
#[cfg(feature = "metal")]
#[ignore = "needs a Mac's GPU"]
fn on_metal_adapters_act_as_merged() {
    let compute = Compute { device: backend::open_metal().unwrap(), ..on_cpu(DType::F32, Kernels::Fused) };
    assert_adapters_act_as_merged(&compute, 2e-4);
}

#[test]
#[ignore = "needs the Metal emulator: scripts/check-apple"]
fn emulated_metal_adapters_with_dropout_give_the_gradients_of_the_cpu() {
    let (spec, batch) = (on_everything(WHOLE_BLOCKS, 0.2, Some(Quantization::Q8)), batch("metal", &[5, 60]));
    let run = || gradients(&adapted(&spec, &on_cpu(DType::F32, Kernels::Fused)), &batch, false).1;
    let expected = run();
    crate::model::tests::metal_emulator::emulated(|| {
        for ((name, actual), (_, expected)) in run().iter().zip(&expected) {
            assert!(relative_error(actual, expected) < 2e-4, "{name}");
        }
    });
}

#[test]
fn with_dropout_the_gradients_match_finite_differences() {
    const STEP: f64 = 1e-6;
    let mut spec = on_some_parts();
    let lora = spec.lora.as_mut().unwrap();
    lora.dropout = 0.3;
    // Beside the GDN mixer, so that their input gradients add up.
    lora.adapters.push(AdapterSpec { parts: vec!["layers.4.mixer.2.k".into()], rank: 2, alpha: 1.0 });
    let (mut model, batch) = (adapted(&spec, &on_cpu(DType::F64, Kernels::Candle)), batch("drop", &[6]));
    for (name, gradient) in gradients(&model, &batch, true).1 {
        let (weight, size) = (model.weight(&name).unwrap(), gradient.sqr().unwrap().sum_all().unwrap());
        let [above, below] = [STEP, -STEP].map(|step| {
            model.set_weight(&name, &(&weight + &gradient * step).unwrap()).unwrap();
            gradients(&model, &batch, false).0
        });
        model.set_weight(&name, &weight).unwrap();
        let ratio = (above - below) / (2.0 * STEP) / size.to_scalar::<f64>().unwrap();
        assert!((ratio - 1.0).abs() < 1e-4, "{name}: {ratio}");
    }
}

#[test]
fn dropout_follows_the_step_but_not_the_split_and_is_off_in_evaluation() {
    let model = adapted(&on_everything(WHOLE_BLOCKS, 0.5, None), &on_cpu(DType::F32, Kernels::Fused));
    let (first, second) = (batch("first", &[9]), batch("second", &[20]));
    let both = Batch {
        inputs: [&second.inputs[..], &first.inputs].concat(),
        targets: [&second.targets[..], &first.targets].concat(),
        lengths: vec![20, 9],
    };
    let loss = |model: &Model, batch: &Batch| gradients(model, batch, false).0;
    let (together, evaluated) = (loss(&model, &both), model.token_losses(&both).unwrap());
    assert!((loss(&model, &first) + loss(&model, &second) - together).abs() < 1e-3);
    assert!((f64::from(evaluated.iter().sum::<f32>()) - together).abs() > 0.02);
    model.draw_dropout_from(Random::new(1, "another step"));
    assert!((loss(&model, &both) - together).abs() > 0.02);
    assert_eq!(model.token_losses(&both).unwrap(), evaluated);
}

#[test]
fn the_base_has_no_room_in_the_optimizers_buffers() {
    let spec = on_everything(WHOLE_BLOCKS, 0.0, None);
    let spec = ModelSpec { vocab_size: 100_000, ..spec };
    let model = Model::new(&spec, &on_cpu(DType::F32, Kernels::Fused), &is_adapter).unwrap();
    let adapters: usize =
        adapter_parameters(&spec, spec.lora.as_ref().unwrap()).iter().map(ParameterInfo::elements).sum();
    // The rest is padding.
    assert!(model.parameters().flat.gradients.elem_count() < 3 * adapters);
}

#[test]
fn new_adapters_start_with_a_uniform_a_and_a_zero_b() {
    let mut model =
        Model::new(&on_everything(WHOLE_BLOCKS, 0.0, None), &on_cpu(DType::F32, Kernels::Fused), &is_adapter).unwrap();
    model.initialise(1).unwrap();
    let largest = |name| model.weight(name).unwrap().abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap();
    assert!((0.12..=0.125).contains(&largest("layers.0.mlp.down.lora_a")));
    assert_eq!(largest("layers.0.mlp.down.lora_b"), 0.0);
}

#[test]
fn fuzz_peft_config() {
    let sample = json!({
        "peft_type": "LORA", "lora_alpha": 32, "bias": "none", "init_lora_weights": true, "use_rslora": false,
        "alpha_pattern": {"layers.0.mlp.up_proj": 8, "^.*(q|v)_proj": 2},
        "trainable_token_indices": {"lm_head": [4, 1]}, "modules_to_save": null, "base_model_name_or_path": "a/b",
    });
    crate::fuzz::fuzz("peft config", &[sample.to_string().into_bytes()], 2000, |_, input| {
        serde_json::from_slice(input).is_ok_and(|config| PeftConfig::read(&config).is_ok())
    });
}
