//! gzip and zstd. A file's first bytes decide, since browsers and other tools unpack a file and leave its name.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use indicatif::ProgressBar;

use super::extension;
use crate::error::{FileContext, Result, bad_input};

const BUFFER_BYTES: usize = 1 << 16;

pub(super) enum Compression {
    Gzip,
    Zstd,
}

pub(super) fn is_named_so(path: &Path) -> bool {
    matches!(extension(path).as_str(), "gz" | "gzip" | "zst" | "zstd")
}

pub(super) fn detect(path: &Path) -> Result<Option<Compression>> {
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(4).read_to_end(&mut start)).reading(path)?;
    Ok(match start[..] {
        // Token ids can be any bytes.
        _ if extension(path) == "bin" => None,
        [0x1f, 0x8b, 8, _] => Some(Compression::Gzip),
        // The second is a frame without content, with which pzstd starts.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Some(Compression::Zstd),
        _ if is_named_so(path) && nearly_compressed(&start) => {
            return Err(bad_input!(
                "{}: its compressed data is damaged or cut short (in its first bytes); if it is not compressed, rename it",
                path.display()
            ));
        }
        _ => None,
    })
}

/// Whether a file's `start` is one of the marks above, cut short or with one wrong byte. Text takes any bytes, so such a
/// file would otherwise be trained on as it is.
fn nearly_compressed(start: &[u8]) -> bool {
    let is_near = |mark: &[u8]| {
        let wrong = mark.iter().zip(start).filter(|(expected, found)| expected != found).count();
        if start.len() < mark.len() { wrong == 0 && !start.is_empty() } else { wrong <= 1 }
    };
    [&[0x1f, 0x8b, 8][..], &[0x28, 0xb5, 0x2f, 0xfd], &[0x50, 0x2a, 0x4d, 0x18]].into_iter().any(is_near)
}

pub(super) fn open(path: &Path, progress: &ProgressBar) -> Result<Box<dyn BufRead>> {
    let file = BufReader::with_capacity(BUFFER_BYTES, progress.wrap_read(File::open(path).reading(path)?));
    let decoder: Box<dyn Read> = match detect(path)? {
        None => return Ok(Box::new(file)),
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        Some(Compression::Zstd) => zstd_decoder(file).reading(path)?,
    };
    Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, Decoded(decoder))))
}

#[cfg(feature = "zstd")]
fn zstd_decoder(file: impl BufRead + 'static) -> io::Result<Box<dyn Read>> {
    let mut decoder = zstd::Decoder::with_buffer(file)?;
    // Some public corpora are packed with `--long=31`.
    decoder.window_log_max(31)?;
    Ok(Box::new(decoder))
}

#[cfg(not(feature = "zstd"))]
fn zstd_decoder(_file: impl BufRead) -> io::Result<Box<dyn Read>> {
    Err(io::Error::other("zstd needs a build with `--features zstd`"))
}

/// Says what a decoder's terse errors mean.
struct Decoded(Box<dyn Read>);

impl Read for Decoded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|cause| match cause.raw_os_error() {
            Some(_) => cause,
            None => io::Error::other(format!("its compressed data is damaged or cut short ({cause})")),
        })
    }
}
