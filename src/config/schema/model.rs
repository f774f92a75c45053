//! `[model]` and `[layer.NAME]`.

use serde_json::{Value, json};

use super::{Refine, any_of, count, flag, map_of, number, one_of, one_or_more, table, text, word};
use crate::config::custom_mixer::Mixers;
use crate::config::field::Bounds::{Fraction, Positive};
use crate::config::read_model::*;
use crate::config::{DepthScale, Differential, MlpKind, NormPlacement, keys};

pub(super) fn model() -> Value {
    let replace = map_of(text().or_off()).and(json!({"propertyNames": {"pattern": "^(0|[1-9][0-9]*)$"}}));
    let mix = number(Positive).and(json!({"exclusiveMaximum": 1})).by_default(0.2);
    let entries = [
        ("from", text().or_off(), "A run folder, checkpoint, export, transformers folder or hub id to start from"),
        ("replace", replace.or_off(), "With `from`: for layers by number, from 0, the spec whose mixers they get"),
        ("width", count(1, MAX_WIDTH), "The width of the residual stream"),
        ("layers", one_or_more(text()), "Names of [layer.NAME] tables, bottom first"),
        ("repeat", count(1, MAX_LAYERS).by_default(1), "The list of `layers`, this many times"),
        ("vocab_size", count(1, MAX_VOCAB_SIZE).or_off(), "Rows of the embedding. Default: the tokenizer's size"),
        ("tie_embeddings", flag(true), "The output head is the embedding"),
        ("norm_eps", number(Positive).by_default(1e-6), "The epsilon of the RMS norms"),
        ("depth_scale", word::<DepthScale>().by_default("none"), "How a layer's contribution shrinks with depth"),
        ("residual_mix", mix, "With depth_scale \"residual\", the t of x = sqrt(1 - t) x + sqrt(t) f(x)"),
        ("rope_theta", number(Positive), "With `from`: a new base for every layer that has RoPE"),
        ("rope_scaling", rope_scaling(), "With `from`: a new scaling for every layer that has RoPE"),
    ];
    table(keys::MODEL, &entries)
}

pub(super) fn layer() -> Value {
    // A program that has registered mixers of its own prints a schema that admits them.
    let custom = |name: String| json!({"type": "object", "required": ["type"], "properties": {"type": {"enum": [name], "description": "A registered mixer"}}});
    let mixer = any_of([gdn(), attention()].into_iter().chain(Mixers::registered().names().map(custom)));
    let mlp = [("type", word::<MlpKind>(), "The activation"), ("hidden", count(1, MAX_HIDDEN), "The inner width")];
    let entries = [
        ("mixer", one_or_more(mixer), "A mixer, or a list of mixers that run side by side on the same input"),
        ("mlp", table(keys::MLP, &mlp).or_off(), "The MLP after the mixer. Default: none"),
        ("norm", word::<NormPlacement>().by_default("pre"), "Whether a branch's input or its output is normed"),
    ];
    table(keys::LAYER, &entries)
}

fn gdn() -> Value {
    let entries = [
        ("type", one_of(["gdn"]), "Gated DeltaNet"),
        ("heads", count(1, MAX_HEADS), "Query and key heads"),
        ("head_dim", count(1, MAX_HEAD_DIM), "The size of a query and key head"),
        ("value_heads", count(1, MAX_HEADS), "A multiple of `heads`. Default: `heads`"),
        ("value_head_dim", count(1, MAX_HEAD_DIM), "The size of a value head. Default: `head_dim`"),
        ("conv_size", count(0, MAX_CONV_SIZE).by_default(4), "Taps of the causal convolution; 0 for none"),
        ("negative_eigenvalues", flag(false), "Doubles beta's range to (0, 2)"),
        ("decay", flag(true), "false gives plain DeltaNet"),
        ("output_gate", flag(true), "Multiplies the normed output by SiLU(z)"),
        ("norm_eps", number(Positive).or_off(), "The epsilon of the output's norm. Default: the model's"),
    ];
    table(keys::GDN, &entries)
}

fn attention() -> Value {
    let qk_norm = one_of(json!([true, "whole"])).or_off().by_default(false);
    let entries = [
        ("type", one_of(["attention"]), "Causal softmax attention"),
        ("heads", count(1, MAX_HEADS), "Query heads"),
        ("head_dim", count(1, MAX_HEAD_DIM), "The size of a head"),
        ("kv_heads", count(1, MAX_HEADS), "Key and value heads; must divide `heads`. Default: `heads`"),
        ("window", count(1, i32::MAX).or_off(), "A query sees the last n keys, its own included. Default: all"),
        ("qk_norm", qk_norm, "true norms q and k in each head, \"whole\" across all heads"),
        ("rope_theta", number(Positive).by_default(10_000), "RoPE's base"),
        ("rope_fraction", number(Fraction).by_default(1), "The share of a head that RoPE rotates; 0 for no RoPE"),
        ("rope_scaling", rope_scaling(), "Stretches RoPE over a longer context. Default: none"),
        ("output_gate", flag(false), "Multiplies the output by a sigmoid gate"),
        ("soft_cap", number(Positive).or_off(), "Scores become c tanh(score / c). Default: none"),
        ("differential", word::<Differential>().or_off().by_default("none"), "Subtracts one map from another"),
        ("differential_norm_weight", flag(true), "Whether the norm after the \"v1\" difference has a weight"),
        ("scalable_softmax", flag(false), "Multiplies q by s ln(n), for n keys in sight and a learned s"),
        ("scalable_softmax_bias", flag(false), "Makes the factor of scalable softmax s ln(n) + b"),
    ];
    table(keys::ATTENTION, &entries)
}

fn rope_scaling() -> Value {
    let turns = |default: u32| number(Positive).by_default(default);
    let of_kind = |(kind, known)| {
        let entries = [
            ("type", one_of([kind]), "Which frequencies are divided, as in transformers' scaling of this name"),
            ("factor", json!({"type": "number", "minimum": 1}), "Divides the slow frequencies"),
            ("original_seq_len", count(1, i32::MAX), "The context that the model was trained on"),
            ("low_freq_factor", turns(1), "The turns over the original context at which the blend starts"),
            ("high_freq_factor", turns(4), "The turns over the original context at which the blend ends"),
            ("beta_slow", turns(1), "The turns over the original context at which the blend starts"),
            ("beta_fast", turns(32), "The turns over the original context at which the blend ends"),
            ("attention_factor", number(Positive), "Multiplies the rotated q and k. Default: 1 + 0.1 ln(factor)"),
            ("truncate", flag(true), "Widens the blend to start and end on one of RoPE's frequencies"),
        ];
        table(known, &entries)
    };
    any_of([("linear", keys::LINEAR_ROPE), ("llama3", keys::LLAMA3_ROPE), ("yarn", keys::YARN_ROPE)].map(of_kind))
        .or_off()
}
