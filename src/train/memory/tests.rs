//! The estimate against measured peaks, and what the planner makes of it.

use std::path::Path;

use super::plan::Placement;
use super::workload::DeviceKind;
use super::*;
use crate::model::GIB;
use crate::train::Recipe;
use crate::train::config::RunConfig;

const GPU: Target = Target { kind: DeviceKind::Cuda, activation_bytes: 2.0 };
const CPU: Target = Target { kind: DeviceKind::Cpu, activation_bytes: 4.0 };

fn recipe(name: &str, changes: &[&str]) -> Recipe {
    let changes: Vec<String> = changes.iter().map(|&change| change.to_owned()).collect();
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("configs/bench/{name}.toml"));
    Recipe::new(RunConfig::load(&path, &changes).unwrap()).unwrap()
}

fn with_370m<T>(changes: &[&str], work: impl FnOnce(Workload) -> T) -> T {
    work(recipe("hybrid-370m", changes).workload())
}

fn plain(micro_batch_size: usize) -> Plan {
    Plan { micro_batch_size, recompute: 0, offload_inputs: 0, piece_tokens: 0, placement: Placement::default() }
}

fn card(gib: f64) -> Limits {
    Limits::supposed(Some(gib))
}

fn planned(name: &str, changes: &[&str], gib: f64) -> Estimate {
    recipe(name, changes).workload().plan(GPU, &card(gib), None).unwrap()
}

fn refusal(name: &str, changes: &[&str], limits: &Limits) -> String {
    recipe(name, changes).workload().plan(GPU, limits, None).unwrap_err().to_string()
}

/// The peaks are what `bench step` measured on an H100.
#[test]
fn the_estimate_is_near_the_measured_peak() {
    for (name, change, peak) in
        [("hybrid-370m", "train.recompute=false", 31.84), ("hybrid-370m", "train.recompute=true", 9.56)]
    {
        let total = planned(name, &[change], 78.0).total() / GIB;
        assert!((total / peak - 1.0).abs() < 0.05, "{name} with {change}: {total} against {peak}");
    }
}

#[test]
fn the_estimate_is_near_the_measured_peak_in_fp8() {
    let total = planned("hybrid-370m", &["train.precision=fp8"], 78.0).total() / GIB;
    assert!((total / 27.73 - 1.0).abs() < 0.02, "{total}");
}

#[test]
fn frozen_parameters_count_as_they_are_stored() {
    let frozen =
        |names: &str| with_370m(&[&format!("train.freeze={names}")], |workload| workload.estimate(GPU, plain(16)));
    let all = frozen("[]");
    assert_eq!(frozen("['layers.*.mlp.gate']").state, all.state, "half of a merged matrix saves nothing");
    let top_four = frozen("['embedding', 'layers.?', 'layers.1?']");
    assert!(top_four.state < 0.3 * all.state && top_four.activations < 0.25 * all.activations);
    assert!(top_four.host > all.host + 1e9, "their exact values wait on the host");
}

#[test]
fn ranks_split_the_rows_and_the_state_of_the_optimizer() {
    let estimate = with_370m(&[], |workload| Workload { ranks: 4, ..workload }.plan(GPU, &card(80.0), None).unwrap());
    assert_eq!((estimate.plan, estimate.state), (plain(4), (10.0 + 8.0 / 4.0) * 369_800_224.0));
    assert_eq!(estimate.sent, 0.75 * 12.0 * 369_800_224.0);
}

#[test]
fn muon_keeps_four_bytes_less_for_each_element_of_its_matrices() {
    let state = |kind: &str| {
        with_370m(&[&format!("optimizer.type={kind}")], |workload| workload.estimate(GPU, plain(16)).state)
    };
    let saved = (state("adamw") - state("muon")) / 4.0;
    // All but the embedding, and the small gates, convolutions and norms.
    assert!((0.995..1.0).contains(&(saved / (369_800_224.0 - 50_304.0 * 1024.0))), "{saved}");
}

#[test]
fn short_documents_keep_more_states() {
    let activations = |document_len| {
        with_370m(&[], |workload| Workload { document_len, ..workload }.estimate(GPU, plain(16)).activations)
    };
    // 18 layers of 8 heads, with a chunk for every 16 tokens instead of 64, at two bytes an element.
    let more = 18.0 * 8.0 * (128.0 * 128.0 + 64.0 * 64.0) * (2048.0 - 512.0) * 2.0;
    let growth = activations(16) - activations(2048);
    assert!((more..1.1 * more).contains(&growth), "{growth}");
}

#[test]
fn a_long_row_counts_only_where_it_is_longer_than_a_pass() {
    let total = |longest_row, rows| {
        with_370m(&[], |workload| Workload { longest_row, ..workload }.estimate(GPU, plain(rows)).total())
    };
    assert_eq!(total(4 * 2048, 1), total(2048, 4));
    assert_eq!(total(4 * 2048, 8), total(2048, 8));
}

#[test]
fn where_smaller_passes_are_enough_the_fewest_equal_ones_are_picked() {
    let picked = |gib| planned("hybrid-370m", &[], gib).plan;
    assert_eq!([80.0, 32.0, 20.0, 16.0].map(picked), [16, 8, 6, 4].map(plain));
    let on_cpu = with_370m(&[], |workload| workload.plan(CPU, &card(16.0), None).unwrap().plan);
    assert_eq!(on_cpu, plain(2));
}

#[test]
fn only_as_many_blocks_are_recomputed_as_must() {
    let long = ["data.seq_len=32768", "train.batch_size=1"];
    let recipe = recipe("hybrid-370m", &long);
    let mut counts = Vec::new();
    for gib in [30.0, 24.0, 16.0] {
        let plan = planned("hybrid-370m", &long, gib).plan;
        let one_fewer = recipe.workload().estimate(GPU, Plan { recompute: plan.recompute - 1, ..plan });
        assert!(one_fewer.total() > 0.92 * gib * GIB && plan.offload_inputs == 0, "{plan}");
        counts.push(plan.recompute);
    }
    assert!(counts.is_sorted_by(|a, b| a < b) && counts[2] < 24, "{counts:?}");
}

#[test]
fn no_rung_of_the_ladder_takes_more_than_the_one_below() {
    let recipe = recipe("qwen3.5-9b-lora-262k", &[]);
    let workload = recipe.workload();
    let estimator = super::estimate::Estimator::new(&workload, GPU);
    for piece_tokens in [0, 512, 16384] {
        let rungs = (0..32).map(|count| (count, 0)).chain((0..=32).map(|count| (32, count)));
        let plan = |(recompute, offload_inputs)| Plan { recompute, offload_inputs, piece_tokens, ..plain(1) };
        assert!(rungs.map(|rung| estimator.estimate(plan(rung)).total()).is_sorted_by(|a, b| a >= b));
    }
}

#[test]
fn a_row_as_long_as_the_context_fits_one_card() {
    let estimate = planned("qwen3.5-9b-lora-262k", &[], 78.0);
    let plan = estimate.plan;
    assert!(plan.piece_tokens > 0 && (1..32).contains(&plan.offload_inputs), "{plan}");
    assert!(estimate.total() <= 0.92 * 78.0 * GIB && estimate.host < 64.0 * GIB);
}

#[test]
fn large_models_fit_with_no_key_of_the_plan() {
    let full = planned("qwen3.5-9b", &[], 78.0);
    assert!(full.plan.placement.offload_masters && full.plan.recompute == 0 && full.host < 120.0 * GIB);
    assert!(planned("qwen3.5-27b-lora-4bit", &[], 22.0).total() < 0.96 * 22.0 * GIB);
    assert!(planned("qwen3.5-0.8b", &[], 12.0).plan.placement.offload_optimizer);

    let on_eight = |name| Workload { ranks: 8, ..recipe(name, &[]).workload() }.plan(GPU, &card(79.0), None).unwrap();
    assert_eq!(on_eight("qwen3.5-27b").plan.placement, Placement { shard: true, ..Placement::default() });
    assert_eq!(on_eight("qwen3.5-0.8b").plan, plain(1), "what fits whole is not sharded");
}

#[test]
fn a_long_row_of_validation_gets_pieces_too() {
    let plan = |longest_valid_row| {
        with_370m(&[], |workload| Workload { longest_valid_row, ..workload }.plan(GPU, &card(16.0), None).unwrap().plan)
    };
    assert_eq!(plan(100_000), plain(4));
    assert_eq!(plan(400_000), Plan { piece_tokens: 131_072, ..plain(4) });
}

#[test]
fn keys_that_are_given_win() {
    let plan = |change: &str, gib| planned("hybrid-370m", &[change], gib).plan;
    assert_eq!(plan("train.recompute=true", 80.0), Plan { recompute: 24, ..plain(16) });
    assert_eq!(plan("train.recompute=5", 80.0), Plan { recompute: 5, ..plain(16) });
    assert_eq!(plan("train.offload_inputs=true", 80.0), Plan { recompute: 24, offload_inputs: 24, ..plain(16) });
    assert_eq!(plan("train.offload_inputs=3", 80.0), Plan { recompute: 3, offload_inputs: 3, ..plain(16) });
    assert_eq!(plan("train.piece_tokens=63", 80.0).piece_tokens, 63);
    assert_eq!(plan("train.shard=true", 80.0), plain(16), "one rank has nothing to shard");
    let kept_whole = plan("train.micro_batch_size=16", 16.0);
    assert!(kept_whole.micro_batch_size == 16 && kept_whole.recompute > 0);
}

#[test]
fn a_resume_keeps_its_plan_where_that_fits() {
    let earlier = Plan { recompute: 7, piece_tokens: 4096, ..plain(8) };
    let resumed =
        |changes: &[&str], gib| with_370m(changes, |own| own.plan(GPU, &card(gib), Some(earlier)).unwrap().plan);
    assert_eq!(resumed(&[], 80.0), earlier);
    assert_eq!(resumed(&["train.micro_batch_size=2"], 80.0), Plan { micro_batch_size: 2, ..earlier });
    assert_eq!(resumed(&[], 12.0), planned("hybrid-370m", &[], 12.0).plan);
}

#[test]
fn a_refusal_names_what_would_fit() {
    let says = |message: &str, phrases: &[&str]| {
        phrases.iter().for_each(|phrase| assert!(message.contains(phrase), "{message}\nlacks {phrase}"));
    };
    let message = refusal("qwen3.5-9b-lora-262k", &["train.recompute=false"], &card(78.0));
    says(&message, &["with `train.recompute` left out", "with `data.seq_len` = 16384"]);
    let message = refusal("qwen3.5-9b-lora-262k", &[], &Limits { host: 8.0 * GIB, ..card(78.0) });
    says(&message, &["and 8.00 are free", "GiB of the host's memory free"]);
    says(&refusal("qwen3.5-27b", &[], &card(78.0)), &["with `[lora]` of rank 16\n"]);
    says(&refusal("qwen3.5-27b", &[], &card(24.0)), &["with `[lora]` of rank 16 and `lora.quantize`"]);
}

#[test]
fn the_disk_must_hold_the_checkpoints_that_lie_there_at_once() {
    let need = |changes: &[&str], steps, existing, free: f64| {
        let train = &recipe("cpu-5m", changes).config.train;
        let need = DiskNeed { train, checkpoint_bytes: 10.0 * GIB, steps, existing };
        need.require(free * GIB, "runs").err().map(|error| error.to_string())
    };
    // Three are kept, and a fourth is written before the oldest goes.
    assert_eq!(need(&[], [0, 1000], 0, 40.0), None);
    let message = need(&[], [0, 1000], 0, 39.0).unwrap();
    assert!(message.contains("4 checkpoints of 10.00 GiB") && message.contains("keep_checkpoints` = 2"), "{message}");
    assert_eq!(need(&[], [0, 400], 0, 20.0), None);
    assert!(need(&[], [0, 401], 0, 20.0).is_some() && need(&[], [0, 1], 0, 9.0).is_some());
    assert!(need(&[], [0, 1000], 0, 15.0).unwrap().contains("`train.save_every` = 0"));
    assert_eq!(need(&["train.save_every=0"], [0, 1000], 0, 10.0), None);
    assert!(need(&["train={save_every=0,milestones=[1,2]}"], [0, 1000], 0, 10.0).is_some());
    // A resume needs room for one more, unless it prunes first or has nothing left to do.
    assert!(need(&[], [600, 1000], 3, 9.0).is_some() && need(&[], [600, 1000], 3, 10.0).is_none());
    assert_eq!(need(&["train.keep_checkpoints=2"], [600, 1000], 3, 0.0), None);
    assert_eq!(need(&[], [1000, 1000], 3, 0.0), None);
}

#[test]
fn a_checkpoint_holds_what_is_trained_and_its_state() {
    assert_eq!(with_370m(&[], |workload| workload.checkpoint_bytes()), 12.0 * 369_800_224.0);
    let recipe = recipe("qwen3.5-0.8b-lora", &[]);
    let workload = recipe.workload();
    let adapters = workload.network.parameters().iter().filter(|info| workload.is_trained(&info.name));
    assert_eq!(workload.checkpoint_bytes(), 12.0 * adapters.map(|info| info.elements() as f64).sum::<f64>());
}

#[test]
fn the_memory_does_not_choose_what_a_balance_loss_is_over() {
    let rows = |changes: &[&str]| [80.0, 58.0].map(|gib| planned("moe-3b", changes, gib).plan.micro_batch_size);
    assert_eq!(rows(&[]), [8, 8]);
    assert_eq!(rows(&["train.batch_size=20"]), [7, 7]);
    let [roomy, tight] = rows(&["layer.gdn.mlp.balance_loss=0", "layer.attn.mlp.balance_loss=0"]);
    assert!(tight < roomy, "{tight} rows against {roomy}");
}
