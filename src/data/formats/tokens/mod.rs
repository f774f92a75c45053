//! Files of token ids that other trainers made: llm.c's, nanoGPT's, Megatron's, and NumPy arrays.

mod ids;
mod megatron;
mod numpy;
mod shards;

use std::io::{Cursor, Read};

use self::ids::Layout;
pub(in crate::data) use self::ids::decode_ids;
pub(in crate::data) use self::megatron::megatron_index;
use super::file::{BLOCK_BYTES, DataFile, read_up_to};
use super::format::Format;
use crate::console::warning;
use crate::data::piece::{Accept, Content, Place, ReadPiece};
use crate::error::{FileContext, Result};

pub(super) fn read(file: &DataFile<'_>, format: Format, accept: Accept<'_>) -> Result<()> {
    let path = file.path;
    let placed = |cause: String| Place::File.error(path, cause);
    let mut reader = file.open()?;
    let start = read_up_to(&mut reader, BLOCK_BYTES).reading(path)?;
    let Layout { id_type, header_bytes, stated_count, mut lengths } = layout(file, format, &start).map_err(placed)?;
    let mut reader = Cursor::new(&start[header_bytes..]).chain(reader);
    let mut next_block = || id_type.decode(&read_up_to(&mut reader, BLOCK_BYTES).reading(path)?).map_err(placed);

    let separator = file.options.separator_id;
    let mut count = 0u64;
    let mut has_separator = false;
    // Where the document that the layout states ends, as a count of ids.
    let mut stated_end = 0u64;
    let mut block = next_block()?;
    while !block.is_empty() {
        let following = next_block()?;
        let mut rest = &block[..];
        while !rest.is_empty() {
            while stated_end == count {
                stated_end = lengths.next().transpose().map_err(placed)?.map_or(u64::MAX, |length| count + length);
            }
            let within = &rest[..(stated_end - count).min(rest.len() as u64) as usize];
            let closed = within.iter().position(|&id| Some(id) == separator);
            let (part, after) = rest.split_at(closed.map_or(within.len(), |last| last + 1));
            rest = after;
            count += part.len() as u64;
            has_separator |= closed.is_some();
            let ends_document = closed.is_some() || count == stated_end || (rest.is_empty() && following.is_empty());
            // llm.c puts the separator before each document, so its first one ends nothing.
            if count > 1 || closed.is_none() {
                accept(ReadPiece { content: Content::Ids(part.to_vec()), place: Place::File, ends_document })?;
            }
        }
        block = following;
    }
    if let Some(stated) = stated_count.filter(|&stated| stated != count) {
        let witness = if header_bytes > 0 { "header" } else { "index" };
        return Err(placed(format!("it has {count} tokens and its {witness} says {stated}")));
    }
    if let Some(id) = separator.filter(|_| !has_separator && stated_end == u64::MAX) {
        warning!("{} has no separator {id}, so it is one document", path.display());
    }
    Ok(())
}

/// What the file says of itself comes before `token_bits`, which a mixture's other files may need.
fn layout(file: &DataFile<'_>, format: Format, start: &[u8]) -> Result<Layout, String> {
    let index = megatron_index(file.path);
    let token_bits = file.options.token_bits;
    let option = file.options.names().token_bits;
    if start.starts_with(numpy::MAGIC) {
        numpy::layout(start)
    } else if format == Format::NumPy && token_bits.is_none() {
        Err(format!(
            "it has no NumPy header; if it holds bare ids, as `numpy.memmap` writes them, give their width in {option}"
        ))
    } else if let Some(layout) = shards::llm_c_layout(start)? {
        Ok(layout)
    } else if format == Format::TokenShard && index.exists() {
        megatron::layout(&index)
    } else {
        shards::bare_layout(start, token_bits, option)
    }
}
