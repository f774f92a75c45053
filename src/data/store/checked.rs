//! Files with a checksum for each block. A block is checked when it is first read, so that opening a terabyte is
//! instant and a flipped byte is still never trained on.
//!
//! A file is its payload, then the CRC-32 of each block of it.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::Mmap;

use crate::backend::map_file;
use crate::durable::{Checksum, Unusable};
use crate::error::{FileContext, Result};

const BLOCK_BYTES: usize = 1 << 16;

pub(super) struct CheckedWriter {
    file: File,
    path: PathBuf,
    block: Vec<u8>,
    sums: Vec<u8>,
    bytes: u64,
}

impl CheckedWriter {
    pub(super) fn create(path: PathBuf) -> Result<Self> {
        Ok(Self { file: File::create(&path).writing(&path)?, path, block: Vec::new(), sums: Vec::new(), bytes: 0 })
    }

    pub(super) fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len() as u64;
        while let Some((rest_of_block, rest)) = bytes.split_at_checked(BLOCK_BYTES - self.block.len()) {
            self.block.extend_from_slice(rest_of_block);
            self.write_block()?;
            bytes = rest;
        }
        self.block.extend_from_slice(bytes);
        Ok(())
    }

    fn write_block(&mut self) -> Result<()> {
        self.sums.extend(crc32fast::hash(&self.block).to_le_bytes());
        self.file.write_all(&self.block).writing(&self.path)?;
        self.block.clear();
        Ok(())
    }

    /// Syncs the file. Gives the payload's length, and the checksum of the blocks' checksums.
    pub(super) fn finish(mut self) -> Result<Checksum> {
        if !self.block.is_empty() {
            self.write_block()?;
        }
        self.file.write_all(&self.sums).and_then(|()| self.file.sync_all()).writing(&self.path)?;
        Ok(Checksum { bytes: self.bytes, crc32: crc32fast::hash(&self.sums) })
    }
}

/// Its errors name the file and say how it is damaged.
pub(super) struct CheckedFile {
    name: String,
    map: Mmap,
    payload_bytes: usize,
    is_checked: Vec<AtomicBool>,
}

impl CheckedFile {
    pub(super) fn open(folder: &Path, name: String, expected: Checksum) -> Result<Self, Unusable> {
        let map = File::open(folder.join(&name)).and_then(|file| map_file(&file));
        let map = map.map_err(|cause| Unusable::of_file(&name, cause))?;
        let blocks = expected.bytes.div_ceil(BLOCK_BYTES as u64);
        let length = expected.bytes.saturating_add(4 * blocks);
        if map.len() as u64 != length {
            return Err(Unusable::Damaged(format!("{name} has {} bytes, and was saved with {length}", map.len())));
        }
        let payload_bytes = expected.bytes as usize;
        if crc32fast::hash(&map[payload_bytes..]) != expected.crc32 {
            return Err(Unusable::Damaged(format!("{name}: its checksum does not match")));
        }
        Ok(Self { name, map, payload_bytes, is_checked: (0..blocks).map(|_| AtomicBool::new(false)).collect() })
    }

    pub(super) fn get(&self, range: Range<usize>) -> Result<&[u8], String> {
        let (payload, sums) = self.map.split_at(self.payload_bytes);
        let bytes = payload.get(range.clone()).ok_or_else(|| format!("{} has no bytes {range:?}", self.name))?;
        for block in range.start / BLOCK_BYTES..range.end.div_ceil(BLOCK_BYTES) {
            if !self.is_checked[block].load(Ordering::Relaxed) {
                let span = block * BLOCK_BYTES..payload.len().min((block + 1) * BLOCK_BYTES);
                if crc32fast::hash(&payload[span.clone()]).to_le_bytes() != sums.as_chunks().0[block] {
                    return Err(format!("{}: the checksum of bytes {span:?} does not match", self.name));
                }
                self.is_checked[block].store(true, Ordering::Relaxed);
            }
        }
        Ok(bytes)
    }
}
