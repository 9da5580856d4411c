//! Paddle's `meta.json`. It is changed in place, so that all else in it stays as it was written.

use super::split::MAX_RANKS;
use serde_json::value::RawValue;
use std::{collections::BTreeMap, ops::Range};

pub(super) const NAME: &str = "meta.json";
pub(super) const MAX_BYTES: u64 = 16 << 20;

pub(super) struct Meta {
    pub ranks: usize,
    pub dimensions: usize,
    pub classes: usize,
    text: String,
    /// Where the number of ranks stands in the text.
    place: Range<usize>,
}

/// Drops a byte order mark, which Python would refuse.
fn decode(bytes: &[u8]) -> Option<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    }
}

impl Meta {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let text = decode(bytes).ok_or("it is not UTF-8 text")?;
        // Python writes these, though JSON lacks them. The stand-ins are as long.
        let strict = text.replace("NaN", "0.0").replace("Infinity", "1.000000");
        let entries: BTreeMap<String, &RawValue> = serde_json::from_str(&strict)
            .map_err(|cause| format!("it is no JSON object: {cause}"))?;
        let count = |key: &str, most: usize| {
            let value = entries.get(key).ok_or_else(|| format!("it lacks {key:?}"))?.get();
            let start = value.as_ptr().addr() - strict.as_ptr().addr();
            let place = start..start + value.len();
            match value.parse().ok().filter(|count| (1..=most).contains(count)) {
                Some(count) => Ok((count, place)),
                None => Err(format!(
                    "its {key:?} is {:?}: expected a whole number from 1 to {most}",
                    text[place].chars().take(40).collect::<String>()
                )),
            }
        };
        let (ranks, place) = count("pretrain_nranks", MAX_RANKS)?;
        let dimensions = count("emb_dim", 1 << 40)?.0;
        let classes = count("num_classes", 1 << 40)?.0;
        Ok(Self { ranks, dimensions, classes, text, place })
    }

    pub fn with_ranks(mut self, ranks: usize) -> Vec<u8> {
        self.text.replace_range(self.place, &ranks.to_string());
        self.text.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_number_of_ranks_changes_however_the_file_was_saved() {
        let text = "\r\n{\"old\": {\"pretrain_nranks\": 4}, \"best\": -Infinity, \"é\": 1e400,\r\n\
                    \t\"num_classes\":37, \"pretrain_nranks\" : 4 ,\"emb_dim\":8}\r\n\r\n";
        let marked = format!("\u{feff}{text}");
        let wide = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.into(), marked.into_bytes(), wide] {
            let meta = Meta::parse(&bytes).unwrap();
            assert_eq!((meta.ranks, meta.dimensions, meta.classes), (4, 8, 37));
            assert_eq!(meta.with_ranks(12), text.replace(" : 4 ", " : 12 ").as_bytes());
        }
    }
}
