//! Paddle's `meta.json`. It is changed in place, so that all else in it stays as it was written.

use super::{split::MAX_RANKS, text};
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

impl Meta {
    pub fn parse(text: String) -> Result<Self, String> {
        // Python writes these, though JSON lacks them. The replacements are as long, and no counts.
        let strict = text.replace("NaN", "0.0").replace("Infinity", "0.000000");
        let entries: BTreeMap<String, &RawValue> = serde_json::from_str(&strict)
            .map_err(|cause| format!("it is no JSON object: {cause}"))?;
        let count = |key: &str, most: usize| {
            let value = entries.get(key).ok_or_else(|| format!("it lacks {key:?}"))?.get();
            let start = value.as_ptr().addr() - strict.as_ptr().addr();
            let place = start..start + value.len();
            let digits = value.trim_matches('"');
            // A number in quotes keeps them when it is replaced.
            let start = start + usize::from(value.starts_with('"'));
            match text::count(digits).filter(|count| (1..=most).contains(count)) {
                Some(count) => Ok((count, start..start + digits.len())),
                None => Err(format!(
                    "its {key:?} is {}: expected a whole number from 1 to {most}",
                    text[place].replace(char::is_control, " ").chars().take(40).collect::<String>()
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
            let meta = Meta::parse(text::decode(&bytes).unwrap()).unwrap();
            assert_eq!((meta.ranks, meta.dimensions, meta.classes), (4, 8, 37));
            assert_eq!(meta.with_ranks(12), text.replace(" : 4 ", " : 12 ").as_bytes());
        }
    }

    #[test]
    fn a_count_may_be_a_float_or_a_string_but_must_be_whole() {
        let with = |ranks| {
            format!(r#"{{"pretrain_nranks": {ranks}, "emb_dim": "8", "num_classes": 1e6}}"#)
        };
        for (old, new) in [("4.0", "12"), (r#""4""#, r#""12""#), (r#"" 4.0 ""#, r#""12""#)] {
            let meta = Meta::parse(with(old)).unwrap();
            assert_eq!((meta.ranks, meta.dimensions, meta.classes), (4, 8, 1_000_000));
            assert_eq!(meta.with_ranks(12), with(new).as_bytes());
        }
        for wrong in ["4.5", "-4", "NaN", "true", "[4]", r#""four""#, r#""""#, r#""Infinity""#] {
            let problem = Meta::parse(with(wrong)).err().unwrap();
            assert!(problem.contains(&format!("is {wrong}: expected a whole")), "{problem}");
        }
    }
}
