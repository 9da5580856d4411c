//! Finds the indexes and the lists of checksums that a resharding would make wrong.

use super::{errors::unreadable, hugging_face, listing::Listing, paddle, shard_header};
use crate::Result;
use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufReader, Read},
    path::Path,
};

/// No file has a longer name.
const MAX_NAME: usize = 255;

/// The words by which a file's name says that it lists other files.
const LIST_WORDS: [&str; 9] =
    ["index", "manifest", "sums", "checksum", "md5", "sha1", "sha256", "sha512", "shards"];
/// The extensions of files that programs read. A log or a README may name shards, and stays true.
const DATA_EXTENSIONS: [&str; 7] = ["json", "yaml", "yml", "toml", "csv", "tsv", "lst"];

/// Whether one of `names` is a word of the file, which may be of any size.
fn mentions(path: &Path, names: &BTreeSet<String>) -> io::Result<bool> {
    let mut word = String::new();
    for byte in BufReader::new(File::open(path)?).bytes() {
        match byte? {
            // In UTF-16, every other byte of these names is zero.
            0 => {}
            byte if byte.is_ascii_alphanumeric() || b"@._-".contains(&byte) => {
                if word.len() <= MAX_NAME {
                    word.push(byte.into());
                }
            }
            _ if names.contains(&word) => return Ok(true),
            _ => word.clear(),
        }
    }
    Ok(names.contains(&word))
}

/// Leaves out each list at the top of the source that names a file which is rewritten.
pub(super) fn leave_out_lists(listing: &mut Listing) -> Result<()> {
    // A file of settings may name `model.safetensors` or `meta.json`, which keep their names.
    let is_numbered = |name: &&String| {
        shard_header::is_shard(name) || paddle::is_shard(name) || hugging_face::is_numbered(name)
    };
    let numbered: BTreeSet<_> = listing.taken.iter().filter(is_numbered).cloned().collect();
    for name in listing.names() {
        let lower = name.to_lowercase();
        let extension = lower.rsplit_once('.').map_or("", |(_, extension)| extension);
        let is_data = DATA_EXTENSIONS.contains(&extension);
        let is_text =
            is_data || ["", "txt"].contains(&extension) || LIST_WORDS.contains(&extension);
        let old_names = if is_text && LIST_WORDS.iter().any(|word| lower.contains(word)) {
            &listing.taken
        } else if is_data && !numbered.is_empty() {
            &numbered
        } else {
            continue;
        };
        let path = listing.source.join(&name);
        if mentions(&path, old_names).map_err(unreadable(&path))? {
            listing.leave_out(name.as_ref(), "it lists the old files");
        }
    }
    Ok(())
}
