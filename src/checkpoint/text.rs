//! Text and numbers as people and their scripts write them.

use super::errors::{bad, unreadable};
use crate::Result;
use std::{fs, path::Path};

/// Drops a byte order mark, which Python would refuse.
pub(super) fn decode(bytes: &[u8]) -> Option<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    }
}

/// Reads a text file of `len` bytes, unless that is over `most`.
pub(super) fn read_text(path: &Path, len: u64, most: u64) -> Result<String> {
    if len > most {
        return Err(bad(path, format!("it has {len} bytes: expected at most {most}")));
    }
    decode(&fs::read(path).map_err(unreadable(path))?)
        .ok_or_else(|| bad(path, "it is not UTF-8 text"))
}

/// Reads `4`, `4.0` and `4e0` alike.
pub(super) fn whole_number(text: &str) -> Option<i64> {
    // Above this, a float may stand for any of several whole numbers.
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let number: f64 = text.trim().parse().ok()?;
    (number.fract() == 0.0 && number.abs() < EXACT).then_some(number as i64)
}

/// As [`whole_number`], for one that cannot be negative.
pub(super) fn count(text: &str) -> Option<usize> {
    whole_number(text)?.try_into().ok()
}
