//! A data set's splits, and which of them is meant.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::mentions::Role;
use super::names::sharded_split;
use crate::console::counted;
use crate::data::OptionNames;

/// Asks for every file, whatever its split.
pub(super) const ALL: &str = "all";

#[derive(Default)]
pub(super) struct Splits {
    /// The files of each split, by its name.
    pub named: BTreeMap<String, Vec<PathBuf>>,
    /// Files of no split. They may hold the rows of any, as `all.jsonl` does.
    pub others: Vec<PathBuf>,
    /// What the names of the files leave open. A split must then be asked for.
    pub doubt: Option<String>,
    /// A training file whose name has a held-out split's word, which was taken for part of a title.
    pub titled: Option<PathBuf>,
}

/// Some of the splits.
pub(super) struct Choice {
    pub name: String,
    /// In order.
    pub files: Vec<PathBuf>,
}

impl Choice {
    pub(super) fn has(&self, name: &PathBuf) -> bool {
        self.files.binary_search(name).is_ok()
    }
}

impl Splits {
    pub(super) fn add(&mut self, role: Role, name: &Path) {
        self.named.entry(role.name().to_owned()).or_default().push(name.to_owned());
    }

    fn files(&self) -> BTreeSet<&PathBuf> {
        self.named.values().flatten().chain(&self.others).collect()
    }

    pub(super) fn file_count(&self) -> usize {
        self.files().len()
    }

    /// The split `name`, several as in `train+validation`, or [`ALL`].
    pub(super) fn asked_for(&self, name: &str, names: &OptionNames) -> Result<Choice, String> {
        self.choice(name).map_err(|part| format!("it has no split {part:?}; {}", self.listing(names)))
    }

    /// The error is the part of `name` that is no split.
    fn choice<'a>(&self, name: &'a str) -> Result<Choice, &'a str> {
        let mut files = BTreeSet::new();
        for part in name.split('+').map(str::trim) {
            let found = self.files_of(part);
            if found.is_empty() {
                return Err(part);
            }
            files.extend(found);
        }
        Ok(Choice { name: name.to_owned(), files: files.into_iter().collect() })
    }

    fn files_of(&self, split: &str) -> Vec<PathBuf> {
        let every_file = self.files().into_iter().cloned();
        let lowercase = split.to_lowercase();
        if let Some(files) = self.named.get(split) {
            files.clone()
        } else if lowercase == ALL {
            every_file.collect()
        } else if let Some(asked) = Role::of_word(&lowercase) {
            let stand_in = || (asked != Role::Train).then(|| self.with_role(Role::Eval)).flatten();
            self.with_role(asked).or_else(stand_in).map_or(Vec::new(), |choice| choice.files)
        } else {
            let is_named_so = |name: &PathBuf| {
                let stem = |part: &std::ffi::OsStr| part.to_string_lossy().split('.').next() == Some(split);
                sharded_split(name) == Some(split) || name.iter().any(stem)
            };
            every_file.filter(is_named_so).collect()
        }
    }

    pub(super) fn for_training(&self, names: &OptionNames) -> Result<Choice, String> {
        self.require_no_doubt(names)?;
        let splits = Vec::from_iter(self.named.keys());
        let for_training = Vec::from_iter(splits.iter().filter(|name| Role::of_split(name) == Some(Role::Train)));
        match (&for_training[..], &splits[..]) {
            _ if self.named.contains_key(Role::Train.name()) => self.asked_for(Role::Train.name(), names),
            ([only], _) => self.asked_for(only, names),
            ([], [only]) if Role::of_split(only).is_none() => self.asked_for(only, names),
            ([], _) => Err(format!("it has no training split; {}", self.listing(names))),
            _ => Err(format!("it has several training splits; {}", self.listing(names))),
        }
    }

    /// What is used where no validation data is named. It is never the test split.
    pub(super) fn for_validation(&self, trained: Option<&str>) -> Option<Choice> {
        self.held_out(&[Role::Validation, Role::Eval], trained)
    }

    /// What is meant where the data set is named as data to score a model on.
    pub(super) fn for_scoring(&self, trained: Option<&str>, names: &OptionNames) -> Result<Choice, String> {
        if trained.is_none_or(|name| name.eq_ignore_ascii_case(ALL)) {
            self.require_no_doubt(names)?;
        }
        let held_out = self.held_out(&[Role::Validation, Role::Eval, Role::Test], trained);
        held_out.map_or_else(|| self.for_training(names), Ok)
    }

    fn require_no_doubt(&self, names: &OptionNames) -> Result<(), String> {
        let Some(doubt) = &self.doubt else { return Ok(()) };
        Err(format!(
            "the names of its files do not show {doubt}; set {} to \"train\" to leave such files out, or to {ALL:?} \
             to read every file, or name the files that you mean in a list or a glob",
            names.split
        ))
    }

    /// The first of `roles` that it has. `test_sft` goes with `train_sft`, and `test_gen` then does not.
    fn held_out(&self, roles: &[Role], trained: Option<&str>) -> Option<Choice> {
        let suffix = trained.and_then(|name| name.strip_prefix(Role::Train.name())).filter(|rest| !rest.is_empty());
        roles.iter().find_map(|&wanted| {
            let is_partner =
                |name: &&String| Role::of_split(name) == Some(wanted) && suffix.is_some_and(|end| name.ends_with(end));
            let partner = self.named.keys().find(is_partner);
            partner.and_then(|name| self.choice(name).ok()).or_else(|| self.with_role(wanted))
        })
    }

    fn with_role(&self, wanted: Role) -> Option<Choice> {
        let names = self.named.keys().filter(|name| Role::of_split(name) == Some(wanted));
        let names = Vec::from_iter(names.map(String::as_str));
        let files = BTreeSet::from_iter(names.iter().flat_map(|&name| self.named[name].iter().cloned()));
        (!files.is_empty()).then(|| Choice { name: names.join("+"), files: files.into_iter().collect() })
    }

    /// What is read, and what is not.
    pub(super) fn summary(&self, chosen: &Choice, validation: Option<&Choice>) -> String {
        let files = self.files();
        let all = counted(files.len(), "data file");
        let mut summary = format!("reading the split {:?}, {} of {all}", chosen.name, chosen.files.len());
        summary.extend(validation.map(|split| format!(", and validating on {:?}", split.name)));
        let is_read = |name: &PathBuf| chosen.has(name) || validation.is_some_and(|split| split.has(name));
        let left_out = Vec::from_iter(files.into_iter().filter(|name| !is_read(name)).take(5));
        summary.extend((!left_out.is_empty()).then(|| format!("; it leaves out files such as {left_out:?}")));
        summary
    }

    fn listing(&self, names: &OptionNames) -> String {
        let splits = Vec::from_iter(self.named.keys());
        format!("its splits are {splits:?}, and {} takes one of them, or {ALL:?}", names.split)
    }
}
