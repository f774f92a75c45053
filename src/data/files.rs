//! Expands paths, folders and globs into files, in an order that is the same on every machine.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::formats::Format;
use super::store::is_store;
use crate::console::{grouped, note, warning};
use crate::error::{FileContext, Result, bad_input};

/// The data files and prepared folders of each pattern in turn, sorted by name. Every pattern must find one.
pub(crate) fn expand(patterns: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for pattern in patterns {
        // A path that exists is taken by its name, even if that name holds `[` or `*`.
        let paths = if pattern.exists() { vec![pattern.clone()] } else { matches(pattern)? };
        for path in paths {
            match (is_store(&path), path.is_dir()) {
                (true, _) => found.push(path),
                (false, true) => found.extend(data_in(&path)?),
                (false, false) => found.push(Format::of(&path).map(|_| path)?),
            }
        }
    }
    found.iter().filter(|path| !path.is_dir()).try_for_each(|path| require_content(path))?;
    Ok(found)
}

/// Refuses what has a data file's name and is none.
fn require_content(path: &Path) -> Result<()> {
    const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";
    const MAX_POINTER_BYTES: u64 = 1024;
    let (about, shown) = (path.metadata().reading(path)?, path.display());
    if !about.is_file() {
        return Err(bad_input!("{shown} is a pipe or a device, and data is read more than once; save it to a file"));
    }
    if about.len() < MAX_POINTER_BYTES && fs::read(path).reading(path)?.starts_with(LFS_POINTER) {
        return Err(bad_input!("{shown} is a Git LFS pointer, not the data; fetch that with `git lfs pull`"));
    }
    Ok(())
}

/// The files and folders that match, in upper or lower case.
fn matches(pattern: &Path) -> Result<Vec<PathBuf>> {
    let folder = pattern.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
    let rest = pattern.strip_prefix(folder).unwrap_or(pattern).to_string_lossy();
    if !rest.contains(['*', '?', '[']) {
        return Err(bad_input!("the data file {} does not exist", pattern.display()));
    }
    let mut paths = vec![if folder.as_os_str().is_empty() { PathBuf::from(".") } else { folder.to_owned() }];
    for part in Path::new(&*rest) {
        let folders = std::mem::take(&mut paths).into_iter().filter(|path| path.is_dir());
        for folder in folders {
            paths.extend(matches_in(&folder, &part.to_string_lossy())?);
        }
    }
    paths.sort();
    // What lies in a folder follows it in this order, and is read with it.
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    if paths.is_empty() {
        return Err(bad_input!("no data file matches {}", pattern.display()));
    }
    Ok(paths)
}

/// What one part of a glob stands for in `folder`. (The glob crate's own search panics on a name that is not UTF-8.)
fn matches_in(folder: &Path, part: &str) -> Result<Vec<PathBuf>> {
    match part {
        ".." => Ok(vec![folder.join(part)]),
        "**" => {
            let mut files = Vec::new();
            walk(folder, &mut Vec::new(), &mut files)?;
            let above =
                files.iter().flat_map(|file| file.ancestors().skip(1).take_while(|path| path.starts_with(folder)));
            Ok(BTreeSet::from_iter(above).into_iter().map(Path::to_owned).collect())
        }
        _ => {
            let pattern = glob::Pattern::new(part).reading(&folder.join(part))?;
            // As in a shell, `*` leaves out hidden files, such as the `._name` that macOS puts beside each file.
            let options = glob::MatchOptions {
                require_literal_leading_dot: true,
                case_sensitive: false,
                require_literal_separator: false,
            };
            let names =
                names_in(folder)?.into_iter().filter(|name| pattern.matches_with(&name.to_string_lossy(), options));
            Ok(names.map(|name| folder.join(name)).collect())
        }
    }
}

fn names_in(folder: &Path) -> Result<Vec<OsString>> {
    let names: io::Result<_> =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    names.reading(folder)
}

/// All data in `folder` and below it. A note names what is left out.
fn data_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    walk(folder, &mut Vec::new(), &mut paths)?;
    let is_data = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_about_the_data = ["readme.", "license."].iter().any(|start| name.starts_with(start));
        is_store(path) || (Format::of(path).is_ok() && !is_about_the_data)
    };
    let (data, others): (Vec<_>, Vec<_>) = paths.into_iter().partition(is_data);
    if !others.is_empty() {
        let shown: Vec<_> = others.iter().take(5).map(|path| path.strip_prefix(folder).unwrap_or(path)).collect();
        note!("{}: left out {} files that are not data, such as {shown:?}", folder.display(), grouped(others.len()));
    }
    if let Some(prepared) = data.iter().find(|path| is_store(path)).filter(|_| !data.iter().all(|path| is_store(path)))
    {
        warning!(
            "{} is read as well as the data files beside it; if it was made from them, they count twice",
            prepared.display()
        );
    }
    if data.is_empty() {
        return Err(bad_input!("the folder {} holds no data file", folder.display()));
    }
    Ok(data)
}

/// `above` holds the folders that led here.
fn walk(folder: &Path, above: &mut Vec<PathBuf>, found: &mut Vec<PathBuf>) -> Result<()> {
    let identity = folder.canonicalize().reading(folder)?;
    if above.contains(&identity) {
        return Err(bad_input!("{} is a link to a folder that it lies in", folder.display()));
    }
    above.push(identity);
    let mut names = names_in(folder)?;
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    for path in names.iter().map(|name| folder.join(name)) {
        if path.is_dir() && !is_store(&path) { walk(&path, above, found)? } else { found.push(path) }
    }
    above.pop();
    Ok(())
}
