//! The header of a safetensors file, apart from its data, which may be larger than memory.

use safetensors::{Dtype, tensor::Metadata};
use serde::Serialize;
use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt, path::Path};

/// The format's own limit.
pub(crate) const MAX_HEADER: u64 = 100_000_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Tensor {
    pub fn bytes(&self) -> u64 {
        // An empty tensor's other sizes may be anything.
        if self.shape.contains(&0) {
            return 0;
        }
        self.shape.iter().product::<usize>() as u64 * self.dtype.bitsize() as u64 / 8
    }
}

/// A kind of file of ours, and the version of it that this release writes.
#[derive(Clone, Copy)]
pub(crate) struct Format(pub &'static str, pub u32);

const KIND: &str = "tierce.format";
const VERSION: &str = "tierce.version";

pub(crate) struct TensorFile {
    pub metadata: BTreeMap<String, String>,
    /// In the order of their data, each with the place of its first byte in the file.
    pub tensors: Vec<(Tensor, u64)>,
}

impl TensorFile {
    /// Opens a file of ours, and takes its kind and its version out of the metadata. An error says
    /// what is wrong with the file, without naming it.
    pub fn open(path: &Path, Format(kind, version): Format) -> Result<(File, Self), String> {
        let (file, mut header) = Self::open_plain(path)?;
        if header.metadata.remove(KIND).is_none_or(|found| found != kind) {
            return Err(format!("its metadata lacks \"{KIND}\": \"{kind}\""));
        }
        match header.metadata.remove(VERSION) {
            Some(found) if found == version.to_string() => Ok((file, header)),
            found => {
                let found = found.map_or("missing".into(), |found| format!("{found:?}"));
                Err(format!("its {VERSION} is {found}: this release reads {version}"))
            }
        }
    }

    /// Opens a safetensors file that any program may have written.
    pub fn open_plain(path: &Path) -> Result<(File, Self), String> {
        let unreadable = |cause| format!("it cannot be read: {cause}");
        // Opening a pipe would wait for a writer.
        let kind = path.metadata().map_err(unreadable)?;
        let len = kind.len();
        let mut prefix = [0; 8];
        if !kind.is_file() || len < 8 {
            return Err("it is no safetensors file, or is truncated".into());
        }
        let file = File::open(path).map_err(unreadable)?;
        file.read_exact_at(&mut prefix, 0).map_err(unreadable)?;
        if prefix == *b"version " {
            return Err("it is a Git LFS pointer, without the data: run `git lfs pull`".into());
        }
        let claimed = u64::from_le_bytes(prefix);
        if claimed > MAX_HEADER.min(len - 8) {
            return Err(format!(
                "it is no safetensors file, or is truncated: its header claims {claimed} bytes of its {len}"
            ));
        }
        let mut text = vec![0; claimed as usize];
        file.read_exact_at(&mut text, 8).map_err(unreadable)?;
        Ok((file, Self::parse(&text, len)?))
    }

    /// `len` is that of the whole file.
    fn parse(text: &[u8], len: u64) -> Result<Self, String> {
        let header: Metadata = serde_json::from_slice(text)
            .map_err(|cause| format!("it is no safetensors file: {cause}"))?;
        let start = 8 + text.len() as u64;
        let expected = start.saturating_add(header.data_len() as u64);
        if len != expected {
            let fault = if len < expected { "truncated" } else { "too long" };
            return Err(format!(
                "it is {fault}: it has {len} bytes, and its header says {expected}"
            ));
        }
        let placed = header.tensors().into_iter().map(|(name, info)| {
            let tensor = Tensor { name, dtype: info.dtype, shape: info.shape.clone() };
            (tensor, start + info.data_offsets.0 as u64)
        });
        let mut tensors: Vec<_> = placed.collect();
        tensors.sort_by(|a, b| (a.1, &a.0.name).cmp(&(b.1, &b.0.name)));
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Ok(Self { metadata, tensors })
    }
}

/// The [`plain_header`] of a file of ours, whose metadata also gives its kind and its version.
pub(crate) fn header(
    Format(kind, version): Format,
    metadata: &BTreeMap<String, String>,
    tensors: &[Tensor],
) -> Vec<u8> {
    let mut metadata = metadata.clone();
    metadata.extend([(KIND.into(), kind.into()), (VERSION.into(), version.to_string())]);
    plain_header(&metadata, tensors)
}

/// Returns all that comes before the data of `tensors`, which follow in this order. Unlike the
/// crate's own writer, it gives the same bytes every time.
pub(crate) fn plain_header(metadata: &BTreeMap<String, String>, tensors: &[Tensor]) -> Vec<u8> {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Entry<'a> {
        Metadata(&'a BTreeMap<String, String>),
        Tensor { data_offsets: [u64; 2], dtype: Dtype, shape: &'a [usize] },
    }
    let mut entries = BTreeMap::from([("__metadata__", Entry::Metadata(metadata))]);
    let mut end = 0;
    for tensor @ Tensor { name, dtype, shape } in tensors {
        let data_offsets = [end, end + tensor.bytes()];
        entries.insert(name, Entry::Tensor { data_offsets, dtype: *dtype, shape });
        end = data_offsets[1];
    }
    let mut text = serde_json::to_vec(&entries).expect("all keys are strings");
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}
