//! Registered mixers. The oracle is the built-in attention, which one of them writes out in plain candle ops.

use train_hybrid::candle::{self, DType, Tensor};
use train_hybrid::{Config, Init, Mixer, MixerParameters, MixerSetup, Model, Result, Sampling, register_mixer};

use super::{assert_alike, assert_refused, tiny, trainer};
use crate::sandbox::{Sandbox, assert_close};

const BUILT_IN: &str = "{ type = 'attention', heads = 1, head_dim = 6, rope_fraction = 0 }";
const OWN: &str = "{ type = 'by_hand', head_dim = 6 }";

/// One head of attention, under the built-in layer's parameter names, and so with its initial weights.
struct ByHand {
    head_dim: usize,
    fault: &'static str,
}

impl Mixer for ByHand {
    fn new(setup: &mut MixerSetup) -> Result<Self> {
        let head_dim = setup.count("head_dim", 1..=64, 4)?;
        let fault = setup.word(
            "fault",
            &["no", "looks ahead", "learns to look", "mixes rows", "cuts", "shape", "name"],
            "no",
        )?;
        if setup.flag("even", true)? && head_dim % 2 == 1 {
            return Err(setup.error("head_dim", "must be even"));
        }
        for name in ["q", "k", if fault == "name" { "out" } else { "v" }] {
            setup.matrix(name, head_dim, setup.width());
        }
        if fault == "learns to look" {
            setup.parameter("gate", &[head_dim], Init::Constant(0.0));
        }
        Ok(Self { head_dim, fault })
    }

    fn output_width(&self) -> usize {
        self.head_dim
    }

    fn forward(&self, x: &Tensor, parameters: &MixerParameters) -> candle::Result<Tensor> {
        let [q, k, v] = ["q", "k", "v"].map(|name| parameters.linear(name, x));
        let mut weights = (q?.matmul(&k?.t()?)? / (self.head_dim as f64).sqrt())?.exp()?;
        if self.fault != "looks ahead" {
            weights = weights.broadcast_mul(&Tensor::tril2(x.dim(1)?, DType::F32, x.device())?)?;
        }
        let weights = weights.broadcast_div(&weights.sum_keepdim(2)?)?;
        let y = if self.fault == "cuts" { weights.detach() } else { weights }.matmul(&v?)?;
        match self.fault {
            "learns to look" => y.broadcast_add(&y.mean_keepdim(1)?.broadcast_mul(parameters.get("gate")?)?),
            "mixes rows" => y.broadcast_sub(&y.mean_keepdim(0)?),
            "shape" => y.flatten_to(1),
            _ => Ok(y),
        }
    }
}

/// A running mean by a loop over the tokens, whose graph is as deep as the document is long.
struct Running(usize);

impl Mixer for Running {
    fn new(setup: &mut MixerSetup) -> Result<Self> {
        let rate = setup.number("rate", 0.0..=1.0, 0.5)?;
        setup.parameter("rate", &[setup.width()], Init::Constant(rate as f32));
        Ok(Self(setup.width()))
    }

    fn output_width(&self) -> usize {
        self.0
    }

    fn forward(&self, x: &Tensor, parameters: &MixerParameters) -> candle::Result<Tensor> {
        let mut means = vec![x.narrow(1, 0, 1)?];
        for token in 1..x.dim(1)? {
            let change = (x.narrow(1, token, 1)? - &means[token - 1])?.broadcast_mul(parameters.get("rate")?)?;
            means.push((&means[token - 1] + change)?);
        }
        Tensor::cat(&means, 1)
    }
}

/// The tiny config with `mixer` in both layers: alone, and side by side with itself and a GDN mixer.
fn with_mixer(sandbox: &Sandbox, mixer: &str) -> Config {
    register_mixer::<ByHand>("by_hand").unwrap();
    let beside = "{ type = 'gdn', heads = 1, head_dim = 6 }";
    let layers =
        format!("model.layers = ['a', 'b']\nlayer.a.mixer = {mixer}\nlayer.b.mixer = [{mixer}, {beside}, {mixer}]");
    tiny(sandbox).with_toml(&layers).unwrap()
}

/// The rows are packed with documents of several lengths.
#[test]
fn a_mixer_trains_and_generates_as_the_built_in_layer_that_it_imitates() -> Result<()> {
    let sandbox = Sandbox::new();
    let variants = ["", "train.recompute = true", "train.freeze = ['layers.*.mixer.k', 'embedding']"];
    for (index, variant) in variants.into_iter().enumerate() {
        let [expected, actual] = [("built-in", BUILT_IN), ("own", OWN)].map(|(name, mixer)| {
            let (config, out) = (with_mixer(&sandbox, mixer).with_toml(variant).unwrap(), format!("{name}-{index}"));
            let model = Model::load(trainer(&sandbox, &config, &out).train().unwrap().folder()).unwrap();
            (model, ["loss", "grad_norm", "valid_loss"].map(|field| sandbox.column(&out, field)).concat())
        });
        assert_eq!(actual.1.len(), 23);
        actual.1.iter().zip(expected.1).for_each(|(actual, expected)| assert_close(*actual, expected, 1e-4));
        let sampling = Sampling::default().max_tokens(20);
        assert_eq!(actual.0.generate("1 and", &sampling)?, expected.0.generate("1 and", &sampling)?);
    }

    for norm in ["pre", "post"] {
        let gradients =
            |mixer| Model::new(&with_mixer(&sandbox, mixer).with("layer.a.norm", norm)?)?.gradients(&[4, 8, 1, 5]);
        let actual = gradients(OWN)?;
        gradients(BUILT_IN)?
            .iter()
            .for_each(|(name, expected)| assert_alike(name, &actual.get(name).unwrap(), expected));
    }
    Ok(())
}

#[test]
fn a_mixer_resumes_exactly_and_is_missed_by_a_program_without_it() -> Result<()> {
    let sandbox = Sandbox::new();
    let config = with_mixer(&sandbox, OWN);
    trainer(&sandbox, &config, "whole").train()?;
    let mut first = trainer(&sandbox, &config, "parts");
    (0..6).for_each(|_| assert!(first.step().unwrap().is_some()));
    drop(first);
    let changed = config.with("layer.a.mixer.even", false)?;
    let resume = train_hybrid::TrainOptions::default().out(sandbox.path("parts")).resume(true);
    assert_refused(train_hybrid::Trainer::with_options(&changed, &resume), "`layer.a.mixer.even` was true");
    trainer(&sandbox, &config, "parts").train()?;
    sandbox.assert_same_run("whole", "parts", 10);

    let before = crate::sandbox::snapshot(&sandbox.path("whole"));
    for command in ["generate whole --prompt a", "--config whole/config.toml --resume"] {
        sandbox.assert_refused(command, "calls `register_mixer` first");
    }
    assert!(before == crate::sandbox::snapshot(&sandbox.path("whole")));
    Ok(())
}

#[test]
fn a_mixers_faults_and_wrong_options_are_named() {
    let sandbox = Sandbox::new();
    for (option, phrase) in [
        ("fault = 'looks ahead'", "\"by_hand\" of `layers.0.mixer` is not causal"),
        ("fault = 'learns to look'", "is not causal"),
        ("fault = 'mixes rows'", "is not causal"),
        ("fault = 'cuts'", "no gradient to `layers.1.mixer.0.q`, `layers.1.mixer.0.k`."),
        ("fault = 'shape'", "returned shape [14, 6], not [2, 7, 6]"),
        ("fault = 'name'", "declares a parameter \"out\""),
        ("fault = 'cut'", "did you mean `cuts`?"),
        ("evn = true", "`layer.a.mixer.evn` is no option of this mixer; did you mean `even`?"),
    ] {
        let config = with_mixer(&sandbox, &format!("{{ type = 'by_hand', head_dim = 6, {option} }}"));
        assert_refused(Model::new(&config).and_then(|model| model.gradients(&[1, 2, 3])), phrase);
    }
    for (mixer, phrase) in [
        ("{ type = 'by_hand', head_dim = 0 }", "a whole number from 1 to 64"),
        ("{ type = 'by_hand', head_dim = 3 }", "`layer.a.mixer.head_dim` must be even"),
        ("{ type = 'by_hnd' }", "did you mean `by_hand`?"),
    ] {
        assert_refused(Model::new(&with_mixer(&sandbox, mixer)), phrase);
    }
    assert_refused(register_mixer::<ByHand>("gdn"), "no built-in name");
}

#[test]
fn a_loop_over_a_long_document_does_not_overflow_the_stack() -> Result<()> {
    register_mixer::<Running>("running")?;
    let config = Config::from_toml("model = { width = 2, layers = ['a'] }\nlayer.a.mixer.type = 'running'")?;
    let ids: Vec<u32> = (0..4000).map(|index| index % 7).collect();
    let gradient = Model::new(&config)?.gradients(&ids)?.get("layers.0.mixer.rate")?.to_vec1::<f32>()?;
    assert!(gradient.iter().all(|value| value.is_normal()), "{gradient:?}");
    assert_refused(Model::new(&config.with("layer.a.mixer.rate", -1)?), "a number from 0 to 1");
    Ok(())
}
