//! Turns paths, folders, globs and hub data sets into files, in an order that is the same on every machine.
//!
//! A file or a glob gives what it names. A folder is a `data_set`, and gives the one of its `splits` that suits the
//! purpose.

mod by_names;
mod card;
mod data_set;
mod globs;
mod mentions;
mod names;
mod splits;
mod walk;

use std::fs;
use std::path::{Path, PathBuf};

use self::by_names::splits_by_names;
use self::data_set::DataSet;
use self::globs::Glob;
use self::mentions::Role;
use self::names::{is_data, is_documentation, is_index, is_metadata};
use super::formats::Format;
use super::store::is_store;
use crate::console::{counted, note, warning};
use crate::data::config::ReadOptions;
use crate::error::{FileContext, Result, bad_input};
use crate::hub::{DatasetUrl, HubDataset};

/// What the data is for, which decides the split that a data set gives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Training,
    /// Training in a run that names no validation data.
    TrainingAndValidation,
    /// `data.valid`. The options' `split` is the one that is trained on.
    Validation,
    Evaluation,
}

/// Data files and prepared folders.
#[derive(Default)]
pub(crate) struct Found {
    pub files: Vec<PathBuf>,
    /// The validation splits, for [`Purpose::TrainingAndValidation`].
    pub validation: Vec<PathBuf>,
}

/// What each pattern in turn gives, sorted by name. Every pattern must give something.
pub(crate) fn find(patterns: &[PathBuf], options: &ReadOptions, purpose: Purpose) -> Result<Found> {
    let mut search = Search { options, purpose, found: Found::default(), has_data_set: false };
    for pattern in patterns {
        match DatasetUrl::of(pattern)? {
            Some(url) => search.add_published(&url, pattern)?,
            // A path that exists is taken by its name, even if that name holds `[` or `*`.
            None if pattern.exists() && !is_index(pattern) => search.add_named(pattern)?,
            None => search.add_missing(pattern)?,
        }
    }
    let Search { mut found, has_data_set, .. } = search;
    if !has_data_set && purpose != Purpose::Validation && (options.subset.is_some() || options.split.is_some()) {
        warning!("`subset` and `split` choose among the files of a folder; a file or a glob is read whole");
    }
    let all = found.files.iter().chain(&found.validation);
    all.filter(|path| !path.is_dir()).try_for_each(|path| require_content(path))?;
    // A run that did not ask for validation does not fail for an empty split.
    found.validation.retain(|path| path.metadata().is_ok_and(|about| about.is_dir() || about.len() > 0));
    Ok(found)
}

struct Search<'a> {
    options: &'a ReadOptions,
    purpose: Purpose,
    found: Found,
    has_data_set: bool,
}

impl Search<'_> {
    fn add_named(&mut self, path: &Path) -> Result<()> {
        if path.is_dir() && !is_store(path) {
            return self.add_data_set(&DataSet::local(path)?);
        } else if !path.is_dir() && Format::of(path).is_none() {
            return Err(bad_input!("{}: {}; a glob reads any other text", path.display(), Format::UNSUPPORTED));
        }
        self.found.files.push(path.to_owned());
        Ok(())
    }

    fn add_missing(&mut self, pattern: &Path) -> Result<()> {
        // Megatron names a data set by what its two files' names share.
        let ids = if is_index(pattern) { pattern.with_extension("bin") } else { pattern.with_added_extension("bin") };
        if ids.is_file() && ids.with_extension("idx").is_file() {
            // A shell's `name.*` gives both.
            if !(is_index(pattern) && self.found.files.last() == Some(&ids)) {
                self.found.files.push(ids);
            }
            return Ok(());
        }
        let folder = pattern.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
        let rest = pattern.strip_prefix(folder).unwrap_or(pattern).to_string_lossy();
        if !Glob::is_one(&rest) {
            let missing = if pattern.exists() { &ids } else { pattern };
            return Err(bad_input!("the data file {} does not exist{}", missing.display(), DatasetUrl::advice(&rest)));
        }
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        let glob = Glob::new(&rest)?;
        let is_folder = |name: &Path| folder.join(name).is_dir();
        for name in self.data_among(glob.search(folder)?, &glob, pattern, is_folder)? {
            if is_folder(&name) {
                self.add_named(&folder.join(name))?;
            } else {
                self.found.files.push(folder.join(name));
            }
        }
        Ok(())
    }

    fn add_published(&mut self, url: &DatasetUrl, pattern: &Path) -> Result<()> {
        let repository = HubDataset::open(url)?;
        let whole = DataSet::published(&repository, pattern.display().to_string());
        let path = Path::new(&url.path);
        if whole.names.contains(path) {
            self.add_named(&whole.file(path)?)?;
        } else if Glob::is_one(&url.path) {
            let glob = Glob::new(&url.path)?;
            let matches = whole.names.iter().filter(|name| glob.covers(name)).cloned().collect();
            for name in self.data_among(matches, &glob, pattern, |_| false)? {
                self.found.files.push(whole.file(&name)?);
            }
        } else if url.path.is_empty() || whole.names.iter().any(|name| name.starts_with(path)) {
            self.add_data_set(&whole.within(path))?;
        } else {
            return Err(whole.error("the data set has no such file or folder"));
        }
        repository.finish();
        Ok(())
    }

    /// Those of a glob's `matches` that it can have meant.
    fn data_among(
        &self,
        mut matches: Vec<PathBuf>,
        glob: &Glob,
        pattern: &Path,
        is_folder: impl Fn(&Path) -> bool,
    ) -> Result<Vec<PathBuf>> {
        let is_sweeping = glob.is_recursive && glob.is_open_ended;
        matches.retain(|name| !(is_metadata(name) || is_index(name) || (is_sweeping && is_documentation(name))));
        let is_source = |name: &Path| Format::of(name) == Some(Format::Source);
        let data_count = matches.iter().filter(|name| is_data(name)).count();
        let is_mostly_source = matches.iter().filter(|name| is_source(name)).count() > data_count;
        if glob.is_open_ended {
            // A script beside data files is not data, but among scripts it is.
            let is_meant = |name: &Path| Format::of(name).is_some() && (is_mostly_source || !is_source(name));
            let others = Vec::from_iter(matches.extract_if(.., |name| !is_meant(name) && !is_folder(name)));
            if !others.is_empty() {
                let shown = &others[..others.len().min(5)];
                let count = counted(others.len(), "file");
                note!("{}: left out {count} that are not data, such as {shown:?}", pattern.display());
            }
        }
        if matches.is_empty() {
            return Err(bad_input!("no data file matches {}", pattern.display()));
        }
        if !is_mostly_source
            && self.is_for_training()
            && let Some(name) = held_out_beside_training(&matches)
        {
            warning!(
                "{} matches {} as well as training files; a folder, in place of the glob, gives only its training split",
                pattern.display(),
                name.display()
            );
        }
        Ok(matches)
    }

    fn add_data_set(&mut self, data_set: &DataSet<'_>) -> Result<()> {
        self.has_data_set = true;
        let names = self.options.names();
        let may_lack = self.purpose == Purpose::Validation;
        let (part, splits) = data_set.subset(self.options.subset.as_deref(), may_lack, names)?;
        let asked = self.options.split.as_deref();
        let chosen = match (self.purpose, asked) {
            (Purpose::Validation, _) | (Purpose::Evaluation, None) => splits.for_scoring(asked, names),
            (_, Some(name)) => splits.asked_for(name, names),
            (_, None) => splits.for_training(names),
        };
        let chosen = chosen.map_err(|cause| data_set.error(cause))?;
        let validation = splits.for_validation(Some(&chosen.name)).filter(|validation| {
            let is_trained_on = validation.files.iter().any(|name| chosen.has(name));
            self.purpose == Purpose::TrainingAndValidation && !is_trained_on
        });
        if chosen.files.len() < splits.file_count() {
            note!("{}: {}", data_set.shown, splits.summary(&chosen, validation.as_ref()));
        }
        if let Some(name) = splits.titled.as_ref().filter(|_| asked.is_none() && self.is_for_training()) {
            note!("{}: names such as {name:?} are taken for titles, not splits, and are trained on", data_set.shown);
        }
        let files = chosen.files.iter().map(|name| part.file(name)).collect::<Result<Vec<_>>>()?;
        if let Some(prepared) = files.iter().find(|path| is_store(path))
            && !files.iter().all(|path| is_store(path))
        {
            warning!(
                "{} is read as well as the data files beside it; if it was made from them, they count twice",
                prepared.display()
            );
        }
        self.found.files.extend(files);
        for name in validation.iter().flat_map(|split| &split.files) {
            self.found.validation.push(part.file(name)?);
        }
        Ok(())
    }

    fn is_for_training(&self) -> bool {
        matches!(self.purpose, Purpose::Training | Purpose::TrainingAndValidation)
    }
}

fn held_out_beside_training(names: &[PathBuf]) -> Option<PathBuf> {
    let mut splits = splits_by_names(names.to_vec(), false).named;
    splits.remove(Role::Train.name())?;
    splits.into_iter().find(|(split, _)| Role::of_split(split) > Some(Role::Train))?.1.into_iter().next()
}

/// Refuses what has a data file's name and is none.
fn require_content(path: &Path) -> Result<()> {
    const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";
    const MAX_POINTER_BYTES: u64 = 1024;
    let about = path.metadata().reading(path)?;
    let shown = path.display();
    if !about.is_file() {
        return Err(bad_input!("{shown} is a pipe or a device, and data is read more than once; save it to a file"));
    }
    if about.len() < MAX_POINTER_BYTES && fs::read(path).reading(path)?.starts_with(LFS_POINTER) {
        return Err(bad_input!("{shown} is a Git LFS pointer, not the data; fetch that with `git lfs pull`"));
    }
    Ok(())
}
