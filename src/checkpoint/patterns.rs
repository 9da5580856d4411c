//! The patterns that say which tensors of a whole model are split, and advice on writing them.

use super::{
    model::{Model, Place, Stored},
    split::{Split, axis_of, leaves_none_empty},
};
use crate::{Error, Result, files::Tensor};
use std::{cmp::Reverse, collections::BTreeMap, path::Path};
use wildmatch::WildMatch;

/// The most lines of tensors in an error.
const MAX_LINES: usize = 30;

fn quote(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| format!("{word:?}"), String::from)
}

fn flag((pattern, axis): &(String, i64)) -> String {
    format!("--split {}", quote(&format!("{pattern}={axis}")))
}

/// Tensors of one shape whose names differ only in the numbers of their layers.
struct Group<'a> {
    pattern: String,
    first: &'a Tensor,
    count: u64,
}

/// Those with the most bytes come first.
fn groups(model: &Model) -> Vec<Group<'_>> {
    let mut groups = BTreeMap::new();
    for Stored { tensor, .. } in model.tensors.values() {
        let words = tensor.name.split('.').map(|word| word.parse::<u64>().map_or(word, |_| "*"));
        let pattern = words.collect::<Vec<_>>().join(".");
        let key = (pattern.clone(), &tensor.shape, tensor.dtype);
        groups.entry(key).or_insert(Group { pattern, first: tensor, count: 0 }).count += 1;
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.count * group.first.bytes()));
    groups
}

/// Lists the model's tensors, on a new line for each group.
fn table(model: &Model) -> String {
    let groups = groups(model);
    let mut text = String::new();
    for Group { pattern, first: Tensor { name, dtype, shape }, count } in
        groups.iter().take(MAX_LINES)
    {
        text += &match count {
            1 => format!("\n  {}: {shape:?} of {dtype}", name.escape_debug()),
            _ => format!("\n  {}: {shape:?} of {dtype}, {count} times", pattern.escape_debug()),
        };
    }
    if groups.len() > MAX_LINES {
        let rest: u64 = groups[MAX_LINES..].iter().map(|group| group.count).sum();
        text += &format!("\n  and {rest} smaller ones");
    }
    text
}

/// Returns the axis of each tensor that `split` matches.
fn matches<'a>(model: &'a Model, split: &(String, i64)) -> Result<Vec<(&'a Tensor, usize)>> {
    let pattern = WildMatch::new(&split.0);
    let tensors = model.tensors.values().map(|stored| &stored.tensor);
    let with_axis = |tensor: &'a Tensor| match axis_of(&tensor.shape, split.1) {
        Some(axis) => Ok((tensor, axis)),
        None => Err(Error::invalid(format!(
            "{} matches {:?}, whose shape {:?} has no axis {}",
            flag(split),
            tensor.name,
            tensor.shape,
            split.1
        ))),
    };
    tensors.filter(|tensor| pattern.matches(&tensor.name)).map(with_axis).collect()
}

/// Marks the tensors that `splits` match as split.
pub(super) fn apply(model: &mut Model, splits: &[(String, i64)]) -> Result<()> {
    let mut axes = BTreeMap::new();
    for split in splits {
        let matched = matches(model, split)?;
        if matched.is_empty() {
            return Err(Error::invalid(format!(
                "{} matches no tensor. A pattern must match a whole name, and these are the names:{}",
                flag(split),
                table(model)
            )));
        }
        for (Tensor { name, .. }, axis) in matched {
            let (earlier_axis, earlier) = *axes.entry(name.clone()).or_insert((axis, split));
            if earlier_axis != axis {
                return Err(Error::invalid(format!(
                    "{} and {} give {name:?} different axes",
                    flag(earlier),
                    flag(split)
                )));
            }
        }
    }
    for (name, Stored { tensor, place }) in &mut model.tensors {
        if let (Some(&(axis, _)), Place::Whole(path, start)) = (axes.get(name), &*place) {
            let mut split = Split::new(&tensor.shape, axis, tensor.dtype.bitsize());
            split.push(path.clone(), *start, tensor.shape[axis]);
            *place = Place::Split(axis, split);
        }
    }
    Ok(())
}

/// Finds a split that works on `ranks` ranks: of the largest tensors, along their longest axis.
fn example(model: &Model, ranks: usize) -> Option<(String, i64)> {
    let fits = |&(tensor, axis): &(&Tensor, usize)| {
        tensor.dtype.bitsize() >= 8 && leaves_none_empty(tensor.shape[axis], ranks)
    };
    let candidates = groups(model).into_iter().take(MAX_LINES).flat_map(|group| {
        let mut axes: Vec<_> = (0..group.first.shape.len()).collect();
        axes.sort_by_key(|&axis| Reverse(group.first.shape[axis]));
        axes.into_iter().map(move |axis| (group.pattern.clone(), axis as i64))
    });
    candidates.into_iter().find(|split| matches(model, split).is_ok_and(|all| all.iter().all(fits)))
}

/// The error for a whole model that came without patterns. It ends in a command that can be copied.
pub(super) fn missing(model: &Model, source: &Path, target: &Path, ranks: usize) -> Error {
    let ending = match example(model, ranks) {
        _ if ranks == 1 => {
            "To keep it a Hugging Face model, give --format hugging-face instead.".into()
        }
        Some(split) => format!(
            "For example:\n  tierce reshard {} {} --ranks {ranks} {}",
            quote(&source.to_string_lossy()),
            quote(&target.to_string_lossy()),
            flag(&split)
        ),
        None => format!("None of those has an axis that gives each of {ranks} ranks a part."),
    };
    Error::invalid(format!(
        "{source:?} is a Hugging Face model, which does not say how it is split. \
         Name the tensors to split with --split PATTERN=AXIS, once for each pattern. \
         Every rank gets the other tensors whole. These are its tensors:{}\n{ending}",
        table(model)
    ))
}
