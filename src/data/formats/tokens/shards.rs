//! llm.c's shards, which have a header, and nanoGPT's, which are bare ids.
//!
//! Any bytes can be read as bare ids, so what is plainly something else is refused here.

use super::ids::{IdType, Layout, decode_ids};
use super::megatron;
use crate::data::formats::format::COMPRESSED_FILES;

/// llm.c's header is 256 words: a magic number, a version, the count of tokens, and zeros.
const LLM_C_HEADER_BYTES: usize = 1024;
/// (magic number, version, bytes an id)
const LLM_C_KINDS: [(u32, u32, usize); 2] = [(20_240_520, 1, 2), (20_240_801, 7, 4)];
/// Above the largest vocabularies in use.
const ID_BOUND: i64 = 1 << 20;
/// Padding and labels are marked with small negative numbers, such as -1 and -100.
const LOWEST_MARK: i64 = -10_000;
/// Fewer numbers than this may look like another type by chance.
const ENOUGH_WORDS: usize = 8;
/// The first bytes of other files that are found with the name `.bin`.
const OTHER_FILES: &[(&[u8], &str)] = &[
    (b"PK\x03\x04", "a zip archive, as `torch.save` and `numpy.savez` write; save the ids with `numpy.save`"),
    (b"\x80\x02\x8a\x0a", "a pickle of `torch.save`; save the ids with `numpy.save`"),
    (b"\x80\x04\x95", "a Python pickle; save the ids with `numpy.save`"),
    (b"\x80\x05\x95", "a Python pickle; save the ids with `numpy.save`"),
    (b"\x89HDF\r\n", "HDF5; save the ids with `numpy.save`"),
    (b"LITPKDS", "a packed data set of LitGPT; save the ids with `numpy.save`"),
    (b"GGUF", "a GGUF model"),
    (b"PAR1", "Parquet; end its name with `.parquet`"),
    (b"ARROW1", "Arrow; end its name with `.arrow`"),
    (megatron::MAGIC, "Megatron's index; end its name with `.idx`"),
];

/// `None` if the file does not `start` with llm.c's header.
pub(super) fn llm_c_layout(start: &[u8]) -> Result<Option<Layout>, String> {
    let mut words = Vec::new();
    decode_ids(&start[..start.len().min(LLM_C_HEADER_BYTES)], 4, &mut words);
    let Some(&(_, version, width)) = LLM_C_KINDS.iter().find(|(magic, ..)| words.first() == Some(magic)) else {
        // Its magic numbers are dates, and its other files hold weights, tokenizers and tests.
        return match words[..] {
            [magic @ 20_240_101..=20_241_231, 1..16, ..] => {
                Err(format!("it is a file of llm.c's with the magic number {magic}, which is no token shard"))
            }
            _ => Ok(None),
        };
    };
    if start.len() < LLM_C_HEADER_BYTES {
        return Err("it ends inside its llm.c header".to_owned());
    }
    if words[1] != version {
        return Err(format!("its llm.c header has version {}, and only {version} is known", words[1]));
    }
    let ids = Layout::bare(IdType::unsigned(width));
    Ok(Some(Layout { header_bytes: LLM_C_HEADER_BYTES, stated_count: Some(words[2].into()), ..ids }))
}

/// Ids of `token_bits`, or else of 16 bits. `option` is what the user sets that with.
pub(super) fn bare_layout(start: &[u8], token_bits: Option<u32>, option: &str) -> Result<Layout, String> {
    if let Some((_, kind)) = COMPRESSED_FILES.iter().chain(OTHER_FILES).find(|(magic, _)| start.starts_with(magic)) {
        return Err(format!("it holds no bare token ids: it is {kind}"));
    }
    let is_letter = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    let words = numbers(start, i32::from_le_bytes);
    let cause = match token_bits {
        Some(16) => return Ok(Layout::bare(IdType::unsigned(2))),
        Some(bits) if bits != 32 => return Err(format!("`token_bits` must be 16 or 32, not {bits}")),
        _ if are_64_bits(start) => "it seems to hold 64-bit ids, not 16-bit or 32-bit ids; save them with `numpy.save`",
        _ if are_floats(start) => "it seems to hold floats, and token ids are integers; save those with `numpy.save`",
        Some(_) if words.iter().all(|&word| (LOWEST_MARK..16 * ID_BOUND).contains(&word.into())) => {
            return Ok(Layout::bare(IdType::signed(4)));
        }
        Some(_) => "`token_bits` is 32, but read so it holds ids past any vocabulary",
        None if (start.len().is_multiple_of(4) || words.len() >= ENOUGH_WORDS) && are_32_bits(&words) => {
            &format!("it seems to hold 32-bit ids; set {option} to 32, or to 16")
        }
        None if words.len() >= ENOUGH_WORDS && are_32_bits(&numbers(start, i32::from_be_bytes)) => {
            &format!("it seems to hold big-endian 32-bit ids; save them with `numpy.save`, or set {option} to 16")
        }
        None if start.len() >= 64 && start.iter().all(is_letter) => {
            &format!("it seems to hold text; end its name with `.txt`, or set {option} to 16")
        }
        None => return Ok(Layout::bare(IdType::unsigned(2))),
    };
    Err(cause.to_owned())
}

fn numbers<const N: usize, T>(bytes: &[u8], decode: fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(decode).collect()
}

fn is_id_or_mark(number: i64) -> bool {
    (LOWEST_MARK..ID_BOUND).contains(&number)
}

/// The upper half of a 32-bit id is below 16, and the lower half seldom is. Of 16-bit ids, both halves are alike.
/// Padding may be most of a file, so what counts is that there are such ids, and not their share.
fn are_32_bits(words: &[i32]) -> bool {
    let are_upper_halves_empty = words.iter().all(|&word| word < 1 << 16) && words.iter().any(|&word| word != 0);
    let lopsided = words.iter().filter(|&&word| word > 0 && word & 0xffff >= 16).count();
    let is_telling = are_upper_halves_empty || lopsided >= 2 || (lopsided == 1 && words.len() >= ENOUGH_WORDS);
    words.len() >= 2 && is_telling && words.iter().all(|&word| is_id_or_mark(word.into()))
}

fn are_64_bits(start: &[u8]) -> bool {
    let words = numbers(start, i64::from_le_bytes);
    words.len() >= 2 && words.iter().all(|&word| is_id_or_mark(word)) && words.iter().any(|&word| word > 0)
}

/// `numpy.zeros` makes floats unless it is told otherwise. Read as floats, real ids are not whole numbers.
fn are_floats(start: &[u8]) -> bool {
    let are_ids = |floats: Vec<f64>| {
        let is_id = |float: &f64| float.fract() == 0.0 && is_id_or_mark(*float as i64);
        floats.len() >= ENOUGH_WORDS && floats.iter().all(is_id) && floats.iter().any(|&float| float > 0.0)
    };
    are_ids(numbers(start, |bytes| f32::from_le_bytes(bytes).into())) || are_ids(numbers(start, f64::from_le_bytes))
}
