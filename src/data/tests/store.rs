//! Stores give back what was written, or say that they are damaged.

use serde_json::{Map, Value};

use super::*;
use crate::durable::sealed;
use crate::fuzz::fuzz;

fn read_store(folder: &Path) -> Result<Vec<Vec<u32>>> {
    let mut corpus = Corpus::default();
    corpus.push(Store::open(folder)?);
    documents(&corpus)
}

#[test]
fn documents_cross_shards_and_blocks_and_ids_widen_when_they_must() {
    let folder = tempfile::tempdir().unwrap();
    let mut written = vec![Vec::from_iter(0..20_000), vec![65_535, 1], vec![65_536, u32::MAX - 1]];
    written.extend((0..5000).map(|id| vec![id, id]));
    write_store(folder.path(), &written);
    assert!(read_store(folder.path()).unwrap() == written);
    let size = |name| fs::metadata(folder.path().join(name)).unwrap().len();
    assert_eq!([size("shard-00000.tokens"), size("shard-00003.tokens")], [2 * 7000 + 4, 4 * 7000 + 4]);
}

#[test]
fn any_flipped_byte_and_any_cut_is_found() {
    let folder = tempfile::tempdir().unwrap();
    write_store(folder.path(), &[vec![1, 2, 3], vec![4, 5]]);
    for path in fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()) {
        let intact = fs::read(&path).unwrap();
        // A line end at the end of the index means nothing.
        for at in 0..intact.trim_ascii_end().len() {
            let mut flipped = intact.clone();
            flipped[at] ^= 2;
            for damaged in [&flipped[..], &intact[..at]] {
                fs::write(&path, damaged).unwrap();
                assert!(read_store(folder.path()).unwrap_err().to_string().contains("is damaged"));
            }
        }
        fs::write(&path, intact).unwrap();
    }
}

/// The checksums are made right again, so that each mutant gets past them.
#[test]
fn fuzz_store() {
    let folder = tempfile::tempdir().unwrap();
    let [index_path, table_path] = ["shards.json", "documents.idx"].map(|name| folder.path().join(name));
    let mut writer = StoreWriter::create(folder.path()).unwrap();
    for document in [&[1, 2, 3][..], &[], &[6]] {
        writer.push(document, None).and_then(|()| writer.end_document()).unwrap();
    }
    writer.push_masked(&[70_000, 5, 4, 3, 2, 1], &[false, false, true, false, true, true], None).unwrap();
    writer.finish(None, None).unwrap();
    let mut samples = [&index_path, &table_path].map(|path| fs::read(path).unwrap());
    samples[0].retain(|byte| !byte.is_ascii_whitespace());
    samples[1].truncate(5 * 16);
    fuzz("store", &samples, 1000, |sample, input| {
        let (index, table) = if sample == 0 { (input, &samples[1][..]) } else { (&samples[0][..], input) };
        let Ok(mut index) = serde_json::from_slice::<Map<String, Value>>(index) else { return false };
        let sum = crc32fast::hash(table).to_le_bytes();
        index.shift_remove("crc32");
        if let Some(Value::Object(file)) = index.get_mut("documents_file") {
            file.insert("crc32".to_owned(), crc32fast::hash(&sum).into());
        }
        fs::write(&index_path, sealed(&index)).and_then(|()| fs::write(&table_path, [table, &sum].concat())).unwrap();
        let read = || {
            let mut corpus = Corpus::default();
            corpus.push(Store::open(folder.path())?);
            let tail = corpus.split_off(2)?;
            tail.batches(Lengths::given(2), 0).try_for_each(|batch| batch.map(drop))?;
            let packing = if input.len().is_multiple_of(2) { Packing::InOrder } else { Packing::BestFit };
            let lengths = Lengths::given(2);
            let both = [Rows::truncated(corpus, lengths)?, Rows::packed_with_chats(tail, lengths, packing)?];
            both.iter().try_for_each(|rows| (0..rows.len()).try_for_each(|row| rows.append(row, &mut Batch::default())))
        };
        read().is_ok()
    });
}
