pub(super) mod chats;
mod delimited;
mod files;
mod formats;
mod layouts;
mod meanings;
mod packing;
mod questions;
mod rows;
mod store;
mod templates;
mod token_files;
mod tokenizers;

use std::fs;
use std::path::Path;

use super::rows::Rows;
use super::store::{Store, StoreWriter};
use super::*;
use crate::data::config::{Packing, ReadOptions};
use crate::error::Result;

fn write_store(folder: &Path, documents: &[Vec<u32>]) {
    let mut writer = StoreWriter::create(folder).unwrap();
    for document in documents {
        writer.push(document, None).and_then(|()| writer.end_document()).unwrap();
    }
    writer.finish(None, None).unwrap();
}

/// The documents that have a target.
fn documents(corpus: &Corpus) -> Result<Vec<Vec<u32>>> {
    let whole = |batch: Batch| [&batch.inputs[..1], &batch.targets].concat();
    corpus.batches(Lengths::given(usize::MAX), 0).map(|batch| batch.map(whole)).collect()
}

fn read_as(name: &str, content: &[u8], tokenizer: &Tokenizer, options: &ReadOptions) -> Result<Vec<Vec<u32>>> {
    documents(&corpus_of(name, content, tokenizer, options)?)
}

fn corpus_of(name: &str, content: &[u8], tokenizer: &Tokenizer, options: &ReadOptions) -> Result<Corpus> {
    let folder = tempfile::tempdir().unwrap();
    let (file, store) = (folder.path().join(name), folder.path());
    fs::write(&file, content).unwrap();
    Reading { tokenizer, options, vocab_size: 100_000 }.tokenise(&[file], store)?;
    let mut corpus = Corpus::default();
    corpus.push(Store::open(store)?);
    Ok(corpus)
}

fn read(name: &str, content: impl AsRef<[u8]>, tokenizer: &Tokenizer) -> Result<Vec<Vec<u32>>> {
    read_as(name, content.as_ref(), tokenizer, &ReadOptions::default())
}
