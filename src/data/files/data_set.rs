//! A folder, here or on the hub, as a data set: its subset, and then the splits of that.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::by_names::splits_by_names;
use super::card::{self, CARD_FILE, Subset};
use super::names::{is_data, is_documentation, is_index, is_metadata};
use super::splits::Splits;
use super::walk::{Step, is_hidden, walk};
use crate::console::{counted, note};
use crate::data::OptionNames;
use crate::data::formats::{Format, megatron_index};
use crate::data::store::is_store;
use crate::error::{Error, FileContext, Result, bad_input};
use crate::hub::HubDataset;

/// `save_to_disk` writes this beside a split's Arrow files.
const SAVED_STATE: &str = "state.json";
/// It writes this above the folders of the splits.
const SAVED_SPLITS: &str = "dataset_dict.json";

pub(super) struct DataSet<'a> {
    /// As the user named it.
    pub shown: String,
    /// In the repository, if there is one.
    folder: PathBuf,
    repository: Option<&'a HubDataset>,
    /// Of all that it holds, relative to `folder`.
    pub names: BTreeSet<PathBuf>,
}

impl<'a> DataSet<'a> {
    pub(super) fn local(folder: &Path) -> Result<Self> {
        let names = walk(folder, |name| if is_hidden(name) { Step::Skip } else { Step::Enter })?;
        let shown = folder.display().to_string();
        Ok(Self { shown, folder: folder.to_owned(), repository: None, names: names.into_iter().collect() })
    }

    pub(super) fn published(repository: &'a HubDataset, shown: String) -> Self {
        let names = repository.names().iter().map(PathBuf::from).filter(|name| !is_hidden(name)).collect();
        Self { shown, folder: PathBuf::new(), repository: Some(repository), names }
    }

    /// The part of it that lies in `folder`.
    pub(super) fn within(&self, folder: &Path) -> Self {
        let names = self.names.iter().filter_map(|name| Some(name.strip_prefix(folder).ok()?.to_owned())).collect();
        Self { shown: self.shown.clone(), folder: self.folder.join(folder), repository: self.repository, names }
    }

    pub(super) fn error(&self, cause: impl Display) -> Error {
        bad_input!("{}: {cause}", self.shown)
    }

    /// Where the file `name` is on this machine, once it has been downloaded if need be.
    pub(super) fn file(&self, name: &Path) -> Result<PathBuf> {
        let Some(repository) = self.repository else { return Ok(self.folder.join(name)) };
        let index = megatron_index(name);
        if Format::of(name) == Some(Format::TokenShard) && self.names.contains(&index) {
            repository.file(&self.folder.join(index))?;
        }
        repository.file(&self.folder.join(name))
    }

    /// The subset's own folder, and its splits. If it `may_lack` the subset, its default stands in.
    pub(super) fn subset(&self, name: Option<&str>, may_lack: bool, names: &OptionNames) -> Result<(Self, Splits)> {
        let declared = self.declared_subsets()?;
        let in_folders = self.names.iter().filter(|name| self.is_data(name));
        let folders = BTreeSet::from_iter(in_folders.flat_map(|name| name.ancestors().skip(1)));
        let asked = declared.iter().find(|subset| name == Some(subset.name().as_str()));
        let subset = match (asked, name) {
            (Some(subset), _) => Some(subset),
            (None, Some(name)) if !name.is_empty() && folders.contains(Path::new(name)) => {
                let part = self.within(Path::new(name));
                return part.undeclared_splits().map(|splits| (part, splits));
            }
            (None, Some(name)) if !may_lack && (name != "default" || !declared.is_empty()) => {
                let at_top = folders.iter().filter(|folder| folder.iter().count() == 1);
                let known = match declared.is_empty() {
                    true => Vec::from_iter(at_top.map(|folder| folder.display().to_string())),
                    false => declared.iter().map(Subset::name).collect(),
                };
                return Err(self.error(format!("it has no subset {name:?}; its subsets are {known:?}")));
            }
            _ if declared.is_empty() => None,
            _ => Some(card::default_subset(&declared).ok_or_else(|| {
                let known = Vec::from_iter(declared.iter().map(Subset::name));
                self.error(format!("it has the subsets {known:?}; name one in {}", names.subset))
            })?),
        };
        let part = self.within(&subset.map(Subset::folder).unwrap_or_default());
        let data = Vec::from_iter(part.names.iter().filter(|name| part.is_data(name)).cloned());
        let splits = match subset.map(|subset| subset.splits(&data)).transpose()?.flatten() {
            Some(splits) if splits.named.is_empty() => {
                return Err(self.error(format!("no data file matches the `data_files` in its {CARD_FILE}")));
            }
            Some(splits) => splits,
            None => part.undeclared_splits()?,
        };
        Ok((part, splits))
    }

    fn declared_subsets(&self) -> Result<Vec<Subset>> {
        if !self.names.contains(Path::new(CARD_FILE)) {
            return Ok(Vec::new());
        }
        let path = self.file(Path::new(CARD_FILE))?;
        card::subsets(&String::from_utf8_lossy(&fs::read(&path).reading(&path)?)).map_err(|cause| self.error(cause))
    }

    fn undeclared_splits(&self) -> Result<Splits> {
        #[derive(Deserialize)]
        struct Saved {
            splits: Vec<String>,
        }
        let data = self.data_files()?;
        if !self.names.contains(Path::new(SAVED_SPLITS)) {
            return Ok(splits_by_names(data, self.repository.is_some()));
        }
        let mut splits = Splits::default();
        for split in self.read_json::<Saved>(Path::new(SAVED_SPLITS))?.splits {
            let files = Vec::from_iter(data.iter().filter(|name| name.starts_with(&split)).cloned());
            if !files.is_empty() {
                splits.named.insert(split, files);
            }
        }
        Ok(splits)
    }

    fn is_data(&self, name: &Path) -> bool {
        is_data(name) || (self.repository.is_none() && is_store(&self.folder.join(name)))
    }

    /// A note names what is left out.
    fn data_files(&self) -> Result<Vec<PathBuf>> {
        let (mut data, mut others): (Vec<_>, Vec<_>) = self.names.iter().cloned().partition(|name| self.is_data(name));
        self.keep_saved_shards(&mut data)?;
        if self.repository.is_some() {
            others.extend(keep_commonest_format(&mut data));
        }
        others.retain(|name| !is_metadata(name) && !is_documentation(name) && !is_index(name));
        let shown = &others[..others.len().min(5)];
        if data.is_empty() {
            let advice = match others.first() {
                None => String::new(),
                Some(_) if self.repository.is_some() => {
                    format!(", only such as {shown:?}; the hub may have converted it at `@refs/convert/parquet`")
                }
                Some(_) => format!(", only such as {shown:?}; a glob such as `**/*.py` reads source files as text"),
            };
            return Err(bad_input!("the folder {} holds no data file{advice}", self.shown));
        }
        if !others.is_empty() {
            note!("{}: left out {} that are not data, such as {shown:?}", self.shown, counted(others.len(), "file"));
        }
        Ok(data)
    }

    /// Beside a saved split lie the results of `map` and the shards of earlier saves. Its state lists the real ones.
    fn keep_saved_shards(&self, data: &mut Vec<PathBuf>) -> Result<()> {
        #[derive(Deserialize)]
        struct State {
            #[serde(rename = "_data_files")]
            shards: Vec<Shard>,
        }
        #[derive(Deserialize)]
        struct Shard {
            filename: PathBuf,
        }
        for state in self.names.iter().filter(|name| name.ends_with(SAVED_STATE)) {
            let is_beside = |name: &Path| name.parent() == state.parent() && Format::of(name) == Some(Format::Arrow);
            if data.iter().any(|name| is_beside(name)) {
                let shards = self.read_json::<State>(state)?.shards;
                let shards = BTreeSet::from_iter(shards.iter().map(|shard| state.with_file_name(&shard.filename)));
                if let Some(lost) = shards.iter().find(|&shard| !self.names.contains(shard)) {
                    return Err(self.error(format!("it lacks {}, which {} lists", lost.display(), state.display())));
                }
                data.retain(|name| !is_beside(name) || shards.contains(name));
            }
        }
        Ok(())
    }

    fn read_json<T: DeserializeOwned>(&self, name: &Path) -> Result<T> {
        let path = self.file(name)?;
        serde_json::from_slice(&fs::read(&path).reading(&path)?).reading(&path)
    }
}

/// A repository often holds its rows in several formats, or notes beside them. Gives back the files that go.
fn keep_commonest_format(data: &mut Vec<PathBuf>) -> Vec<PathBuf> {
    let mut counts = BTreeMap::new();
    for name in data.iter() {
        *counts.entry(Format::of(name)).or_insert(0usize) += 1;
    }
    let commonest = counts.into_iter().max_by_key(|&(_, count)| count).and_then(|(format, _)| format);
    data.extract_if(.., |name| Format::of(name) != commonest).collect()
}
