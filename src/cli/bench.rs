//! `train-hybrid bench`.

use candle_core::{DType, Device};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser};
use clap::{Args, Subcommand};
use hybrid_ops::bench::{ATTENTION_SHAPES, GDN_SHAPES, OpTimes};
use hybrid_ops::profile::KernelTime;
use serde_json::{Value, json};

use super::sampling::up_to;
use super::{ConfigArgs, DeviceArgs};
use crate::console::output;
use crate::error::{Result, bad_input};
use crate::generation::benchmark::Workload;
use crate::generation::config::MAX_BATCH;
use crate::lora::require_quantisable;
use crate::model::compute_choice::KernelChoice;
use crate::model::spec::{LoraSpec, ModelSpec, Quantization};
use crate::model::{Compute, GIB, Model};
use crate::train::benchmark::Benchmark;
use crate::train::speed::peak_flops;

#[derive(Subcommand)]
pub(super) enum BenchCommand {
    /// Times the GDN recurrence, forward and backward
    Gdn(GdnArgs),
    /// Times causal attention, forward and backward
    Attention(AttentionArgs),
    /// Times the training step of a config, on random tokens
    Step(StepArgs),
    /// Times the reading of prompts and decoding, on a config's shape with random weights
    Generate(GenerateArgs),
}

#[derive(Args)]
pub(super) struct GdnArgs {
    /// The sizes to time
    #[arg(long, default_value = "pretrain", value_parser = PossibleValuesParser::new(GDN_SHAPES.iter().map(|shape| shape.name)))]
    shape: String,
    #[command(flatten)]
    common: OpArgs,
}

#[derive(Args)]
pub(super) struct AttentionArgs {
    /// The sizes to time
    #[arg(long, default_value = "short", value_parser = PossibleValuesParser::new(ATTENTION_SHAPES.iter().map(|shape| shape.name)))]
    shape: String,
    #[command(flatten)]
    common: OpArgs,
}

#[derive(Args)]
struct OpArgs {
    #[command(flatten)]
    compute: DeviceArgs,
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub(super) struct StepArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// The steps to time
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = RangedU64ValueParser::<usize>::new().range(1..=1_000_000))]
    steps: usize,
    /// The steps before those, which warm up
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = RangedU64ValueParser::<usize>::new().range(0..=1_000_000))]
    warmup: usize,
    /// Fills each row with documents of log-uniform length, 16 tokens or more, instead of one
    #[arg(long)]
    packed: bool,
    /// Also lists the time of each kernel in one step
    #[arg(long)]
    profile: bool,
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub(super) struct GenerateArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// The sequences that run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(MAX_BATCH))]
    batch: usize,
    /// The tokens of each prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = up_to(1 << 24))]
    prompt_tokens: usize,
    /// The new tokens to time in each sequence
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = up_to(1 << 24))]
    tokens: usize,
    /// Keeps the projections quantised, as `generate --quantize` does: tcq4, q8_0 or q4_0
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantization>,
    /// Also lists the time of each kernel in one step
    #[arg(long)]
    profile: bool,
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn run(command: &BenchCommand) -> Result<()> {
    match command {
        BenchCommand::Gdn(args) => print(&time_gdn(args)?, args.common.json),
        BenchCommand::Attention(args) => print(&time_attention(args)?, args.common.json),
        BenchCommand::Step(args) => print(&time_step(args)?, args.json),
        BenchCommand::Generate(args) => print(&time_generation(args)?, args.json),
    }
}

fn rounded(value: f64, decimals: i32) -> f64 {
    (value * 10f64.powi(decimals)).round() / 10f64.powi(decimals)
}

/// `time` gets the device, the type, and how many timings to take the median of.
fn time_op(
    args: &OpArgs,
    shape: &str,
    time: impl FnOnce(&Device, DType, usize) -> candle_core::Result<OpTimes>,
) -> Result<Value> {
    let compute = args.compute.open(KernelChoice::Fused)?;
    let times = time(&compute.device, compute.dtype, if compute.is_cpu() { 7 } else { 51 })?;
    let mut report = json!({
        "shape": shape,
        "device": compute.device_name(),
        "precision": compute.dtype.as_str(),
        "forward_ms": rounded(times.forward_ms, 3),
        "forward_backward_ms": rounded(times.forward_backward_ms, 3),
    });
    if let Some(bytes) = times.saved_bytes {
        report["saved_bytes"] = bytes.into();
    }
    Ok(report)
}

fn time_gdn(args: &GdnArgs) -> Result<Value> {
    let shape = GDN_SHAPES.iter().find(|shape| shape.name == args.shape).ok_or_else(|| bad_input!("no such shape"))?;
    time_op(&args.common, shape.name, |device, dtype, runs| shape.time(device, dtype, runs))
}

fn time_attention(args: &AttentionArgs) -> Result<Value> {
    let shape = ATTENTION_SHAPES.iter().find(|shape| shape.name == args.shape);
    let shape = shape.ok_or_else(|| bad_input!("no such shape"))?;
    time_op(&args.common, shape.name, |device, dtype, runs| shape.time(device, dtype, runs))
}

fn time_step(args: &StepArgs) -> Result<Value> {
    let started = std::time::Instant::now();
    let mut recipe = args.config.recipe()?;
    let mut benchmark = Benchmark::new(&mut recipe, args.packed)?;
    let set_up = started.elapsed().as_secs_f64();
    let first_step = (args.warmup > 0).then(|| benchmark.median_seconds(0, 1)).transpose()?;
    let seconds = benchmark.median_seconds(args.warmup.saturating_sub(1), args.steps)?;
    let estimate = benchmark.estimate;
    let compute = benchmark.compute().clone();
    let tokens_per_s = benchmark.tokens() as f64 / seconds;
    let mut report = json!({
        "device": compute.device_name(),
        "precision": compute.precision_name(),
        "micro_batch_size": estimate.plan.micro_batch_size,
        "plan": estimate.plan.to_string(),
        "step_ms": rounded(seconds * 1e3, 1),
        "tokens_per_s": tokens_per_s.round(),
        "share_of_peak": peak_flops(&compute).map(|peak| rounded(tokens_per_s * benchmark.flops_per_token() / peak, 3)),
        "peak_gib": peak_gib(&compute)?,
        "estimated_gib": rounded(estimate.total() / GIB, 3),
        "host_peak_gib": if estimate.host > 0.0 { peak_of(&Device::Cpu)? } else { None },
        "estimated_host_gib": (estimate.host > 0.0).then(|| rounded(estimate.host / GIB, 3)),
        "set_up_s": rounded(set_up, 2),
        "first_step_s": first_step.map(|seconds| rounded(set_up + seconds, 2)),
    });
    if args.profile {
        report["kernels"] = kernel_list(&benchmark.profile()?);
    }
    Ok(report)
}

fn time_generation(args: &GenerateArgs) -> Result<Value> {
    let recipe = args.config.recipe()?;
    let compute = recipe.compute()?;
    // As a loaded model is, which keeps no exact copy of its matrices on the host.
    let lora = recipe.spec.lora.clone().unwrap_or(LoraSpec::without_adapters(None));
    let lora = LoraSpec { quantize: args.quantize.or(lora.quantize), ..lora };
    args.quantize.map_or(Ok(()), |format| require_quantisable(&recipe.spec, format, "quantize"))?;
    let mut model = Model::frozen(&ModelSpec { lora: Some(lora), ..recipe.spec.clone() }, &compute)?;
    model.initialise(recipe.config.seed)?;
    let speeds =
        Workload { batch: args.batch, prompt_tokens: args.prompt_tokens, steps: args.tokens as u64 }.time(&model)?;
    let mut report = json!({
        "device": compute.device_name(),
        "precision": compute.precision_name(),
        "batch": args.batch,
        "prompt_tokens": args.prompt_tokens,
        "tokens_per_s": rounded(speeds.tokens_per_s, 1),
        "prompt_tokens_per_s": rounded(speeds.prompt_tokens_per_s, 1),
        "peak_gib": peak_gib(&compute)?,
    });
    if args.profile {
        report["kernels"] = kernel_list(&speeds.kernels);
    }
    Ok(report)
}

fn peak_gib(compute: &Compute) -> Result<Option<f64>> {
    peak_of(&compute.device)
}

fn peak_of(device: &Device) -> Result<Option<f64>> {
    Ok(hybrid_ops::backend::device_memory(device)?.map(|memory| rounded(memory.peak as f64 / GIB, 3)))
}

fn kernel_list(kernels: &[KernelTime]) -> Value {
    let entry = |kernel: &KernelTime| json!({"name": kernel.name, "calls": kernel.calls, "ms": rounded(kernel.milliseconds, 3)});
    kernels.iter().map(entry).collect()
}

/// A line for each figure that is known, then the kernels' table.
fn print(report: &Value, as_json: bool) -> Result<()> {
    if as_json {
        return output(report);
    }
    for (key, value) in report.as_object().into_iter().flatten() {
        match value {
            Value::Null => {}
            Value::String(text) => output(format_args!("{key:20} {text}"))?,
            Value::Array(kernels) => {
                let ms = |kernel: &Value| kernel["ms"].as_f64().unwrap_or_default();
                output(format_args!("\n{:9.2} ms  all kernels", kernels.iter().map(ms).sum::<f64>()))?;
                for kernel in kernels {
                    let calls = kernel["calls"].to_string();
                    let name = kernel["name"].as_str().unwrap_or_default();
                    output(format_args!("{:9.2} ms  {calls:>4} x {name}", ms(kernel)))?;
                }
            }
            figure => output(format_args!("{key:20} {figure}"))?,
        }
    }
    Ok(())
}
