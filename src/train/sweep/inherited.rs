//! What a sweep's run takes from the checkpoint that it branches from, where its config is silent.
//!
//! A run's input spells its model out, so the plan must know the checkpoint's mix. It needs the packing to count steps.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::checkpoint::{Lookup, SavedModel};
use crate::console::Quiet;
use crate::data::config::Packing;
use crate::model::spec::ModelSpec;
use crate::train::config::RunConfig;
use crate::train::defaults::packing_of;

#[derive(Clone)]
pub(super) struct Inherited {
    pub spec: ModelSpec,
    pub packing: Packing,
}

/// Opening a checkpoint reads all of it, and many runs share one.
#[derive(Default)]
pub(super) struct Origins(BTreeMap<PathBuf, Option<Inherited>>);

impl Origins {
    /// For the run of `config` in `folder`. Once it has saved, its origin may be gone. If neither opens, the run itself
    /// says why.
    pub(super) fn inherited_by(&mut self, config: &RunConfig, folder: &Path) -> Option<Inherited> {
        let open = |path: &Path| {
            let _quiet = Quiet::new();
            let saved = SavedModel::open_with(path, Lookup::also_at(config.model.from.as_deref())).ok()?;
            Some(Inherited { packing: packing_of(&saved.training_state().ok()?), spec: saved.description.spec.clone() })
        };
        let origin = config.train.branch_from.as_ref()?;
        self.0.entry(origin.clone()).or_insert_with(|| open(origin)).clone().or_else(|| open(folder))
    }
}
