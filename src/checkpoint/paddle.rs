//! A folder in which Paddle has saved a classifier whose last layer is split by columns.

use super::{
    errors::{bad, unreadable},
    listing::{Found, Listing},
    meta::{self, Meta},
    output::{Output, Part, are_equal},
    paddle_tensor::Header,
    split::{Split, check_ranks, counted, leaves_none_empty, share},
    text::read_text,
};
use crate::Result;
use std::{collections::BTreeSet, fs::File, io::BufReader, path::Path, sync::Arc};

/// The shards of one tensor: `dist@softmax@rank@00003.w_0_velocity_0` and its like.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Family {
    word: String,
    /// `w_0` or `b_0`.
    parameter: &'static str,
    state: String,
}

impl Family {
    /// Also gives the rank's digits.
    fn of(name: &str) -> Option<(Self, &str)> {
        let (word, rest) = name.strip_prefix("dist@")?.split_once("@rank@")?;
        let (digits, ending) = rest.split_once('.')?;
        let parameter = ["w_0", "b_0"].into_iter().find(|start| ending.starts_with(start))?;
        let state = &ending[parameter.len()..];
        let is_state =
            state.starts_with('_') && state.chars().all(|c| c == '_' || c.is_alphanumeric());
        let is_rank = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        let family = Self { word: word.into(), parameter, state: state.into() };
        (is_rank && (is_state || state.is_empty())).then_some((family, digits))
    }

    fn name(&self, rank: impl std::fmt::Display) -> String {
        format!("dist@{}@rank@{rank:05}.{}{}", self.word, self.parameter, self.state)
    }

    /// Adam keeps a power of each beta, which is one number, and the same on every rank.
    fn is_split(&self) -> bool {
        !self.state.contains("_pow_acc")
    }

    fn shape(&self, meta: &Meta, columns: usize) -> Vec<usize> {
        match self.parameter {
            _ if !self.is_split() => vec![1],
            "w_0" => vec![meta.dimensions, columns],
            _ => vec![columns],
        }
    }
}

pub(super) fn is_shard(name: &str) -> bool {
    Family::of(name).is_some()
}

fn read_meta(listing: &mut Listing) -> Result<Meta> {
    let (path, len) = listing.take(meta::NAME)?;
    let text = read_text(&path, len, meta::MAX_BYTES)?;
    let meta @ Meta { ranks, classes, .. } = Meta::parse(text).map_err(|e| bad(&path, e))?;
    if leaves_none_empty(classes, ranks) {
        Ok(meta)
    } else {
        Err(bad(&path, format!("its {classes} classes leave one of {ranks} ranks with none")))
    }
}

/// Those that have a shard, and those that they imply.
fn families(listing: &Listing, meta: &Meta) -> Result<BTreeSet<Family>> {
    let mut families = BTreeSet::new();
    for name in listing.names() {
        let Some((family, digits)) = Family::of(&name) else { continue };
        let rank = digits.parse().ok().filter(|&rank: &usize| rank < meta.ranks);
        if rank.is_none_or(|rank| family.name(rank) != name) {
            let last = meta.ranks - 1;
            let ranks = meta.ranks;
            let problem =
                format!("it is an extra shard: meta.json has {ranks} ranks, 00000 to {last:05}");
            return Err(bad(&listing.source.join(&name), problem));
        }
        let parameter = Family { state: String::new(), ..family.clone() };
        families.extend([Family { parameter: "w_0", ..parameter.clone() }, parameter, family]);
    }
    Ok(families)
}

/// Gives the header of rank 0's shard, and the whole.
fn gather(listing: &mut Listing, meta: &Meta, family: &Family) -> Result<(Header, Split)> {
    let mut found: Option<(Header, Split, Arc<Path>, u64)> = None;
    for rank in 0..meta.ranks {
        let (path, len) = listing.take(&family.name(rank))?;
        let path: Arc<Path> = path.into();
        let file = BufReader::new(File::open(&path).map_err(unreadable(&path))?);
        let (header, start) = Header::read(file, len).map_err(|problem| bad(&path, problem))?;
        let element = header.element;
        let expected = family.shape(meta, share(meta.classes, rank, meta.ranks).len());
        if header.shape != expected {
            let problem =
                format!("its shape is {:?}, but meta.json implies {expected:?}", header.shape);
            return Err(bad(&path, problem));
        }
        let axis = expected.len() - 1;
        let whole = Split::new(&expected, axis, 8 * element.bytes);
        let (first, whole, first_path, first_start) =
            found.get_or_insert((header, whole, path.clone(), start));
        if element != first.element {
            let problem =
                format!("its type is {}, but rank 0's is {}", element.name, first.element.name);
            return Err(bad(&path, problem));
        }
        let runs = [(&*path, start), (&**first_path, *first_start)];
        if !family.is_split() && !are_equal(runs, len - start).map_err(unreadable(&path))? {
            return Err(bad(&path, "it differs from rank 0's, though it is not split"));
        }
        whole.push(path, start, expected[axis]);
    }
    Ok(found.map(|found| (found.0, found.1)).expect("there is at least one rank"))
}

pub(super) fn plan(listing: &mut Listing, ranks: usize) -> Result<Found> {
    let meta = read_meta(listing)?;
    let old = counted(meta.ranks);
    let dimensions = meta.dimensions;
    let classes = meta.classes;
    let mut description =
        vec![format!("Paddle's files for {old}: {dimensions} dimensions × {classes} classes")];
    let mut outputs = Vec::new();
    for family in families(listing, &meta)? {
        let (Header { element, .. }, whole) = gather(listing, &meta, &family)?;
        let name = family.name("*****");
        let shape = family.shape(&meta, classes);
        description.push(format!("{}: {shape:?} of {}", name.escape_debug(), element.name));
        for rank in 0..ranks {
            let columns = if family.is_split() { share(classes, rank, ranks) } else { 0..1 };
            let header = Header { element, shape: family.shape(&meta, columns.len()) }.encode();
            outputs.push(Output::new(
                family.name(rank),
                vec![Part::Bytes(header), whole.part(columns)],
            ));
        }
    }
    check_ranks(&[(classes, "classes".into())], ranks)?;
    outputs.push(Output::new(meta::NAME, vec![Part::Bytes(meta.with_ranks(ranks))]));
    Ok(Found { description, outputs })
}
