//! A config with all that it refers to looked up, except the data: the tokenizer, the model's shape, the weights to
//! start from, and which parameters train at what rate. Enough to describe a run or to time its step.

mod objective;

use std::sync::Arc;

use super::adapters::{self, AdapterValues};
use super::memory::{TeacherLoad, Workload};
use super::objective::Teacher;
use super::optimizer::method_for;
use crate::checkpoint::{ModelDescription, SavedModel, Source};
use crate::console::warning;
use crate::data::config::TokenizerChoice;
use crate::data::config::USUAL_SEQ_LEN;
use crate::data::{DataShape, Dataset, Lengths, Mixture, Tokenizer};
use crate::error::{Result, bad_input};
use crate::interop::context_length;
use crate::lora::config::AdapterStart;
use crate::model::spec::{AdapterSpec, ModelSpec};
use crate::model::{Compute, Donor, Model, Network, Sharding, Storage, parameter_list};
use crate::parallel::Group;
use crate::train::config::RunConfig;

pub(crate) struct Recipe {
    pub config: RunConfig,
    pub spec: ModelSpec,
    pub tokenizer: Tokenizer,
    /// The weights to start from: `model.from`, or the checkpoint that is resumed.
    pub(super) start: Option<SavedModel>,
    /// With `[lora]`.
    adapters: Option<AdapterValues>,
    /// Whether `start` still has what `model.replace` replaces.
    is_to_replace: bool,
    /// With `[distill]`.
    pub teacher: Option<Teacher>,
}

impl Recipe {
    /// For a run from step 0.
    pub(crate) fn new(config: RunConfig) -> Result<Self> {
        // The base may take long to open, and the adapter's run may be pruning meanwhile.
        let _hold = config.lora.as_ref().and_then(|lora| match &lora.start {
            AdapterStart::Saved { from } => crate::checkpoint::hold(from),
            AdapterStart::New { .. } => None,
        });
        let mut start = config.model.from.as_deref().map(SavedModel::open).transpose()?;
        if let Some(AdapterStart::Saved { from }) = config.lora.as_ref().map(|lora| &lora.start) {
            start = start.map(|base| base.with_settings_of_adapter(from)).transpose()?;
        }
        let recipe =
            Self { is_to_replace: !config.model.replace.is_empty(), ..Self::starting_from(config, start, false)? };
        if let Some(start) = &recipe.start {
            let mut kept = recipe.config.model.replace.undo(recipe.spec.clone(), &start.description.spec)?;
            kept.vocab_size = start.description.spec.vocab_size;
            if recipe.spec.vocab_size < kept.vocab_size {
                return Err(bad_input!(
                    "`model.vocab_size` is {}, but {} has {} tokens: a vocabulary can grow, and cannot shrink",
                    recipe.spec.vocab_size,
                    start.folder.display(),
                    kept.vocab_size
                ));
            }
            start.require_fit(&kept)?;
            for change in recipe.changes_since(&kept, start) {
                warning!("compared with {}, {change}", start.folder.display());
            }
            recipe.config.model.replace.ignored(&recipe.spec).iter().for_each(|ignored| warning!("{ignored}"));
        } else if let Some(forgetfulness) = recipe.spec.forgetfulness() {
            warning!("{forgetfulness}");
        }
        recipe.with_adapters(false)?.with_teacher(false)
    }

    /// For a run that goes on from `checkpoint`.
    pub(super) fn resuming(config: RunConfig, checkpoint: SavedModel) -> Result<Self> {
        Self::starting_from(config, Some(checkpoint), true)?.with_adapters(true)?.with_teacher(true)
    }

    /// `start` stands for `model.from`, so that a resume does not need that model to exist any more.
    fn starting_from(config: RunConfig, start: Option<SavedModel>, is_resumed: bool) -> Result<Self> {
        let base = start.as_ref().filter(|_| config.model.from.is_some());
        let end_token = config.data.end_token.as_deref();
        let tokenizer = match (&config.data.tokenizer, base) {
            (Some(choice), _) => Tokenizer::open(choice, end_token)?,
            (None, Some(base)) => {
                end_token.into_iter().try_fold(base.description.tokenizer.clone(), Tokenizer::ending_with)?
            }
            (None, None) => Tokenizer::open(&TokenizerChoice::Bytes, end_token)?,
        };
        let earlier = start.as_ref().map(|start| &start.description.tokenizer);
        let tokenizer = earlier.filter(|_| is_resumed).into_iter().fold(tokenizer, Tokenizer::resumed_from);
        let tokenizer = tokenizer.with_chat(&config.data.chat, earlier)?;
        let base_spec = base.map(|base| &base.description.spec);
        let vocab_size = base_spec.map_or(tokenizer.vocab_size(), |spec| spec.vocab_size);
        let spec = config.model.shape.as_ref().map(|shape| match &start {
            Some(start) => shape.continuing(&start.description.spec).spec(vocab_size),
            None => shape.spec(vocab_size),
        });
        let spec = spec.or_else(|| base_spec.cloned());
        let spec = spec.ok_or_else(|| bad_input!("the config gives neither a model's shape nor `model.from`"))?;
        let mut spec = config.model.replace.apply(spec)?;
        spec.vocab_size = config.model.vocab_size.unwrap_or(spec.vocab_size);
        config.model.rope_change.iter().try_for_each(|change| change.apply(&mut spec))?;
        config.model.balance_change.iter().try_for_each(|change| change.apply(&mut spec))?;

        Ok(Self { config, spec, tokenizer, start, adapters: None, is_to_replace: false, teacher: None })
    }

    /// Adds what `[lora]` asks for, after which all parameters are known.
    fn with_adapters(mut self, is_resumed: bool) -> Result<Self> {
        let plan = |lora| adapters::plan(lora, &self.spec, self.start.as_ref(), is_resumed);
        (self.spec.lora, self.adapters) = self.config.lora.as_ref().map(plan).transpose()?.unzip();
        self.check_patterns().map(|()| self)
    }

    /// For a new run with `[lora]`: the tokens of `data` that the base never learnt get rows of their own. A resume keeps
    /// those of its checkpoint.
    pub(super) fn train_unlearnt_tokens(&mut self, data: &Mixture) -> Result<()> {
        let (Some(values @ (AdapterValues::New | AdapterValues::Loaded(_))), Some(base)) =
            (&self.adapters, &self.start)
        else {
            return Ok(());
        };
        if adapters::token_rows_names(&self.spec).iter().any(|name| self.trainable(name)) {
            values.add_untrained_tokens(&mut self.spec, base, data)?;
            self.spec.lora.iter().for_each(|lora| adapters::announce_tokens(&lora.tokens, &self.tokenizer));
        }
        Ok(())
    }

    fn check_patterns(&self) -> Result<()> {
        let parameters = parameter_list(&self.spec);
        let mut names: Vec<&str> = parameters.iter().map(|parameter| parameter.name.as_str()).collect();
        if !names.iter().any(|name| self.trainable(name)) {
            return Err(bad_input!("`train.freeze` freezes every parameter, so nothing is left to train"));
        }
        // Whether there are token rows is known only once the data is read.
        let token_rows = adapters::token_rows_names(&self.spec);
        names.extend(token_rows.iter().filter(|_| self.spec.lora.is_some()).map(String::as_str));
        let rate_patterns = self.config.optimizer.lr_factors.iter().map(|(pattern, _)| pattern);
        self.config.train.freeze.iter().chain(rate_patterns).try_for_each(|pattern| pattern.require_match(&names))
    }

    /// How `spec` and this tokenizer differ from the saved ones.
    pub(super) fn changes_since(&self, spec: &ModelSpec, saved: &SavedModel) -> Vec<String> {
        let mut changes = spec.changes_since(&saved.description.spec);
        if self.tokenizer != saved.description.tokenizer {
            changes.push(format!("the tokenizer was {} and is now {}", saved.description.tokenizer, self.tokenizer));
        } else if self.tokenizer.has_other_template_than(&saved.description.tokenizer) {
            changes.push("the chat template has changed".to_owned());
        }
        changes
    }

    /// The transformers folder that the model descends from.
    pub(crate) fn source(&self) -> Option<Arc<Source>> {
        self.start.as_ref()?.description.source.clone()
    }

    /// Whether `model.replace` brings in mixers' weights that the base has no match for. A new window, say, brings none.
    pub(super) fn has_new_mixers(&self) -> bool {
        let shapes = |spec: &ModelSpec| {
            let of_mixers = parameter_list(spec).into_iter().filter(|parameter| self.is_new(&parameter.name));
            Vec::from_iter(of_mixers.map(|parameter| (parameter.name, parameter.shape)))
        };
        match &self.start {
            Some(base) if self.is_to_replace => shapes(&base.description.spec) != shapes(&self.spec),
            _ => !self.config.model.replace.layers().is_empty(),
        }
    }

    /// A tuned model is scored as its base is.
    fn eval_lengths(&self) -> Lengths {
        let of_start = self.start.as_ref().map(|start| start.description.eval_lengths);
        of_start.unwrap_or(Lengths::of_own_model(self.config.data.seq_len()))
    }

    /// With `data.seq_len` left out, a chat may fill the model's context, and validation is `eval` without a length.
    pub(crate) fn data_shape(&self) -> DataShape {
        let vocab_size = self.spec.vocab_size;
        let packing = self.config.packing();
        if let Some(given) = self.config.data.seq_len.map(Lengths::given) {
            return DataShape { vocab_size, train: given, valid: given, packing };
        }
        let valid = self.eval_lengths();
        // The run may have given the model a longer RoPE.
        let context = context_length(&self.spec, 0, self.source().as_ref().map(|source| &source.origin));
        let chat = valid.chat.max(Lengths::of_context(context).chat);
        DataShape { vocab_size, train: Lengths { text: USUAL_SEQ_LEN, chat }, valid, packing }
    }

    pub(crate) fn dataset(&self) -> Result<Dataset> {
        let dataset = Dataset::load(&self.config.data, &self.tokenizer, self.data_shape())?;
        if let Some(teacher) = &self.teacher {
            teacher.require_data(&dataset, &self.tokenizer, self.spec.vocab_size)?;
        }
        Ok(dataset)
    }

    pub(crate) fn trainable(&self, name: &str) -> bool {
        let is_token_rows = || adapters::token_rows_names(&self.spec).iter().any(|own| own == name);
        let is_base = self.spec.lora.is_some() && !AdapterSpec::is_name(name) && !is_token_rows();
        !is_base && !self.config.train.freeze.iter().any(|pattern| pattern.matches(name))
    }

    /// The names of the parameters that do not train.
    pub(super) fn frozen(&self) -> Vec<String> {
        let names = parameter_list(&self.spec).into_iter().map(|parameter| parameter.name);
        names.filter(|name| !self.trainable(name)).collect()
    }

    pub(crate) fn compute(&self) -> Result<Compute> {
        let train = &self.config.train;
        Compute::open(train.device, train.precision, train.kernels)
    }

    /// What the memory plan works from: on one rank, with documents that fill their rows.
    pub(crate) fn workload(&self) -> Workload<'_> {
        let load = |teacher: &Teacher| TeacherLoad::new(&teacher.spec, self.shared_with_teacher());
        let teacher = self.teacher.as_ref().map(load);
        Workload { teacher, ..Workload::new(&self.spec, &self.config, &|name| self.trainable(name)) }
    }

    pub(crate) fn flops_per_token(&self) -> f64 {
        let seq_len = self.config.data.seq_len();
        let base = Some(&self.spec).filter(|_| self.config.dpo.is_some() && !self.keeps_reference());
        let beside = self.teacher.as_ref().map(|teacher| &teacher.spec).or(base);
        Network::new(&self.spec).flops_per_token(seq_len, &|name| self.trainable(name))
            + beside.map_or(0.0, |spec| Network::new(spec).forward_flops_per_token(seq_len))
    }

    pub(crate) fn description(&self) -> Result<ModelDescription> {
        let base = self.adapters.as_ref().map(|adapters| adapters.base_name(self.start.as_ref(), self.config.seed));
        let earlier = self.start.as_ref().map(|start| &start.description);
        Ok(ModelDescription {
            stop_ids: ModelDescription::stop_ids_after(earlier, &self.tokenizer),
            spec: self.spec.clone(),
            tokenizer: self.tokenizer.clone(),
            seq_len: self.config.data.seq_len().max(earlier.map_or(0, ModelDescription::learnt_length)),
            eval_lengths: self.eval_lengths(),
            source: self.source(),
            base: base.transpose()?,
        })
    }

    /// The model with its starting weights. All ranks of `group` must ask for it together.
    pub(crate) fn model(&self, compute: &Compute, group: &Group) -> Result<Model> {
        let train = &self.config.train;
        let rows_together = &|info: &_| method_for(&self.config.optimizer, &self.spec, info).rows_together(info);
        let peers = group.peers().filter(|_| train.shard == Some(true));
        let storage = Storage {
            offloads_masters: train.offload_masters == Some(true),
            sharding: peers.map(|peers| Sharding { peers, rows_together }),
        };
        let mut model = Model::stored(&self.spec, compute, &|name| self.trainable(name), &storage)?;
        match &self.start {
            Some(start) if self.is_to_replace => {
                let donor = Donor {
                    spec: &start.description.spec,
                    weight: &|name| start.weight(name),
                    source: &|info| start.source(info),
                };
                model.hybridise(donor, &self.config.model.replace.layers(), self.config.seed)?;
            }
            Some(start) => match &self.adapters {
                Some(adapters) => adapters.fill(&mut model, start, self.config.seed)?,
                None => model.set_base_weights(&|info| start.source(info))?,
            },
            None => model.initialise(self.config.seed)?,
        }
        Ok(model)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn configs() -> std::path::PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("configs")
    }

    fn load(path: &Path) -> Recipe {
        RunConfig::load(path, &[]).and_then(Recipe::new).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    #[test]
    fn every_shipped_config_loads_with_its_data() {
        let pattern = format!("{}/**/*.toml", glob::Pattern::escape(configs().to_str().unwrap()));
        let mut paths: Vec<_> = glob::glob(&pattern).unwrap().map(Result::unwrap).collect();
        // The tests of `sweep` load these.
        paths.retain(|path| !path.starts_with(configs().join("sweeps")));
        assert!(paths.len() >= 8);
        // Those that start from a hub id need the network.
        let is_local =
            |config: RunConfig| config.model.from.is_none_or(|from| from.is_absolute()) && config.distill.is_none();
        paths.retain(|path| is_local(RunConfig::load(path, &[]).unwrap()));
        for path in paths {
            let recipe = load(&path);
            assert!(recipe.config.train.length().is_some());
            recipe.dataset().unwrap();
        }
    }

    /// The counts are those of the PyTorch models that the benchmarks race.
    #[test]
    fn the_benchmark_configs_have_the_peers_parameters_and_batches() {
        for (name, parameters, rows, seq_len) in [
            ("cpu-5m", 4_605_528, 8, 512),
            ("hybrid-125m", 126_704_364, 16, 2048),
            ("hybrid-370m", 369_800_224, 16, 2048),
            ("hybrid-1.4b", 1_375_623_488, 4, 4096),
        ] {
            let recipe = load(&configs().join(format!("bench/{name}.toml")));
            let count: usize = parameter_list(&recipe.spec).iter().map(|parameter| parameter.elements()).sum();
            assert_eq!(
                (count, recipe.config.train.batch_size, recipe.config.data.seq_len()),
                (parameters, rows, seq_len),
                "{name}"
            );
        }
    }
}
