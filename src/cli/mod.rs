//! The command line: its grammar, and one module for each command. Nothing below this layer prints a result.

mod answers;
mod bench;
mod chat;
mod compare;
mod describe;
mod eval;
mod export;
mod generate;
mod init;
mod prepare;
mod preview;
mod sampling;
mod selftest;
mod stories;
mod sweep;
mod train;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};

use crate::api::{self, LoadOptions};
use crate::console::{note, output, write_error};
use crate::data::config::ReadOptions;
use crate::error::{Error, Result, failure};
use crate::model::Compute;
use crate::model::compute_choice::{DeviceChoice, KernelChoice, Precision};
use crate::model::spec::Quantization;
use crate::train::Recipe;
use crate::train::config::RunConfig;

/// Trains hybrid Gated DeltaNet and attention language models from a TOML file.
#[derive(Parser)]
#[command(
    name = "train-hybrid",
    version,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    arg_required_else_help = true,
    after_help = "To start: train-hybrid init && train-hybrid --config train.toml"
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    config: Option<ConfigArgs>,
    #[command(flatten)]
    train: train::TrainArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Writes a starter config that runs as it is, and its data
    Init(init::InitArgs),
    /// Lists a config's layers, parameters, FLOPs and memory, without building the model
    Describe(describe::DescribeArgs),
    /// Tokenises data into memory-mapped shards, and can train a tokenizer on it
    Prepare(prepare::PrepareArgs),
    /// Trains a grid of configs and seeds, and compares the runs
    Sweep(sweep::SweepArgs),
    /// Prints a config's first rows as the model will see them, with the targets marked
    Preview(preview::PreviewArgs),
    /// Measures a model's loss on data, or how many of its answers are right
    Eval(eval::EvalArgs),
    /// Continues a prompt, or each row of a file
    Generate(generate::GenerateArgs),
    /// Talks with a model in the terminal
    Chat(chat::ChatArgs),
    /// Writes a model's weights, config and tokenizer, without its training state
    Export(export::ExportArgs),
    /// Prints runs side by side, with the keys that differ and the spread over seeds
    Compare(compare::CompareArgs),
    /// Checks every kernel on this device against its plain form
    Selftest(selftest::SelftestArgs),
    /// Times a kernel, the training step or generation
    #[command(subcommand)]
    Bench(bench::BenchCommand),
    /// Prints the JSON schema of a config, for editors
    Schema,
    /// Prints a script that lets a shell complete commands and flags
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
}

/// Runs the `train-hybrid` command on the arguments of this process, and returns its exit status.
pub fn run_command_line() -> ExitCode {
    api::tune_process();
    let Err(error) = dispatch(Cli::parse()) else { return ExitCode::SUCCESS };
    match error {
        Error::Interrupted { .. } | Error::SweepInterrupted { .. } => note!("{error}"),
        _ => write_error(&error),
    }
    ExitCode::from(error.exit_status())
}

fn dispatch(cli: Cli) -> Result<()> {
    match cli.command {
        None => train::run(cli.config.as_ref(), &cli.train),
        Some(Command::Init(args)) => init::run(&args),
        Some(Command::Prepare(args)) => prepare::run(&args),
        Some(Command::Sweep(args)) => sweep::run(&args),
        Some(Command::Preview(args)) => preview::run(&args),
        Some(Command::Eval(args)) => eval::run(&args),
        Some(Command::Generate(args)) => generate::run(&args),
        Some(Command::Chat(args)) => chat::run(&args),
        Some(Command::Export(args)) => export::run(&args),
        Some(Command::Describe(args)) => describe::run(&args),
        Some(Command::Compare(args)) => compare::run(&args),
        Some(Command::Schema) => output(format_args!("{:#}", crate::train::config::editor_schema())),
        Some(Command::Completions { shell }) => completions(shell),
        Some(Command::Selftest(args)) => selftest::run(&args),
        Some(Command::Bench(command)) => bench::run(&command),
    }
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    // Into memory, because clap panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut <Cli as clap::CommandFactory>::command(), "train-hybrid", &mut script);
    // clap_complete 4.6 spells the hyphen in our name in two ways, and bash would then complete no command's flags.
    output(String::from_utf8_lossy(&script).replace("train__subcmd__hybrid", "train__hybrid").trim_end())
}

fn output_json(report: &impl serde::Serialize) -> Result<()> {
    output(serde_json::to_string(report).map_err(|cause| failure!("cannot write the report: {cause}"))?)
}

/// The flags of every command that reads a config.
#[derive(Args)]
// clap leaves the group of a struct with a flattened field empty, and would then never see these flags as given.
#[group(args = ["config"])]
struct ConfigArgs {
    /// The config file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Overrides a value of the config, as in train.steps=100; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    compute: DeviceArgs,
}

impl ConfigArgs {
    /// Each `--set`, then the flags that stand for one.
    fn assignments(&self) -> Vec<String> {
        let device = self.compute.device.map(|device| format!("train.device={device}"));
        let precision = self.compute.precision.map(|precision| format!("train.precision={precision}"));
        self.set.iter().cloned().chain(device).chain(precision).collect()
    }

    fn config(&self) -> Result<api::Config> {
        let mut assignments = self.assignments().into_iter();
        assignments.try_fold(api::Config::load(&self.config)?, |config, next| config.with_assignment(&next))
    }

    fn load(&self) -> Result<RunConfig> {
        self.config()?.read()
    }

    fn recipe(&self) -> Result<Recipe> {
        Recipe::new(self.load()?)
    }
}

/// The flags of every command that computes.
#[derive(Args)]
struct DeviceArgs {
    /// auto, cpu, cuda, cuda:N or metal
    #[arg(long)]
    device: Option<DeviceChoice>,
    /// auto, f32, bf16 or fp8
    #[arg(long)]
    precision: Option<Precision>,
}

impl DeviceArgs {
    fn open(&self, kernels: KernelChoice) -> Result<Compute> {
        let precision = self.precision.unwrap_or(Precision::Auto).outside_training();
        Compute::open(self.device.unwrap_or(DeviceChoice::Auto), precision, kernels)
    }
}

/// The flags of every command that reads data files without a config.
#[derive(Args)]
struct ReadArgs {
    /// The field or column that holds a row's text [default: input_ids, or else text]
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// The field or column that holds a row's prompt
    #[arg(long, value_name = "NAME", conflicts_with = "text_field")]
    prompt_field: Option<String>,
    /// The field or column that holds the answer to it
    #[arg(long, value_name = "NAME", conflicts_with = "text_field")]
    completion_field: Option<String>,
    /// Fields of rows and turns that are not read, with commas between them
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    ignored_fields: Vec<String>,
    /// The id that ends a document in llm.c and nanoGPT shards
    #[arg(long, value_name = "ID")]
    separator_id: Option<u32>,
    /// The width of the ids in a token file without a header [default: 16]
    #[arg(long, value_name = "BITS", value_parser = PossibleValuesParser::new(["16", "32"]).try_map(|bits| bits.parse::<u32>()))]
    token_bits: Option<u32>,
    /// The subset of a folder or a hub data set
    #[arg(long, value_name = "NAME")]
    subset: Option<String>,
    /// Its split, or all [default: train to prepare; validation, or else test, to evaluate]
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
}

impl ReadArgs {
    fn options(&self) -> ReadOptions {
        ReadOptions {
            text_field: self.text_field.clone(),
            prompt_field: self.prompt_field.clone(),
            completion_field: self.completion_field.clone(),
            ignored_fields: self.ignored_fields.clone(),
            separator_id: self.separator_id,
            token_bits: self.token_bits,
            subset: self.subset.clone(),
            split: self.split.clone(),
            pairs: false,
            are_flags: true,
        }
    }
}

/// The arguments of every command that runs a saved model.
#[derive(Args)]
struct ModelArgs {
    /// A run folder (its newest checkpoint), RUN@best, a checkpoint, an export, a transformers folder or a hub id
    model: PathBuf,
    /// A LoRA adapter to merge into the model: a PEFT folder or hub id, or a LoRA run or checkpoint
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// Keeps the projections quantised, with any adapter beside them as in training: tcq4, q8_0 or q4_0
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantization>,
    #[command(flatten)]
    compute: DeviceArgs,
    /// fused, or candle for the plain form of every op
    #[arg(long, default_value = "fused")]
    kernels: KernelChoice,
}

impl ModelArgs {
    fn model(&self) -> Result<api::Model> {
        let options = LoadOptions::default()
            .device(self.compute.device.unwrap_or(DeviceChoice::Auto))
            .precision(self.compute.precision.unwrap_or(Precision::Auto))
            .kernels(self.kernels)
            .only_to_compute();
        let options = self.quantize.iter().fold(options, LoadOptions::quantize);
        api::Model::load_with(&self.model, &self.adapter.iter().fold(options, LoadOptions::adapter))
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_grammar_is_consistent() {
        super::Cli::command().debug_assert();
    }
}
