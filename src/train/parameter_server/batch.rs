//! Gradients on a trainer: checked, and added up until they are sent.

use super::{BlockPlan, plan::Cut};
use crate::{Error, Result};
use std::collections::{BTreeMap, HashMap, btree_map, hash_map};

/// A parameter's gradient, for [`Trainer::push`](crate::Trainer::push).
#[derive(Clone, Copy, Debug)]
pub struct Gradient<'a> {
    name: &'a str,
    rows: Option<&'a [usize]>,
    values: &'a [f32],
}

impl<'a> Gradient<'a> {
    /// All of a dense parameter's.
    pub fn dense(name: &'a str, values: &'a [f32]) -> Self {
        Self { name, rows: None, values }
    }

    /// Some rows of a table's, one after another. Repeated rows add up.
    pub fn rows(name: &'a str, rows: &'a [usize], values: &'a [f32]) -> Self {
        Self { name, rows: Some(rows), values }
    }

    /// Gives the parameter's number.
    pub(super) fn check(&self, plan: &BlockPlan) -> Result<usize> {
        let (parameter, cut) = plan.find(self.name)?;
        let problem = match (cut.is_table, self.rows) {
            (true, None) => "a table: expected its gradient by row",
            (false, Some(_)) => "dense: expected its gradient whole",
            _ => return check_access(cut, self.rows, self.values.len()).map(|()| parameter),
        };
        Err(Error::invalid(format!("{:?} is {problem}", self.name)))
    }
}

/// Whether a buffer of `len` elements suits these rows of a parameter, or all of it.
pub(super) fn check_access(cut: &Cut, rows: Option<&[usize]>, len: usize) -> Result<()> {
    let name = &cut.name;
    let count = rows.map_or(cut.rows(), <[_]>::len);
    if let Some(row) = rows.into_iter().flatten().find(|&&row| row >= cut.rows()) {
        let last = cut.rows() - 1;
        return Err(Error::invalid(format!("{name:?} has no row {row}: expected 0 to {last}")));
    }
    match count.saturating_mul(cut.width) {
        expected if expected == len => Ok(()),
        expected => Err(Error::invalid(format!(
            "the buffer for {name:?} has {len} elements: expected {expected}, for {count} rows of {}",
            cut.width
        ))),
    }
}

pub(super) fn add(sum: &mut [f32], values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}

pub(super) fn divide(values: &mut [f32], count: usize) {
    if count > 1 {
        values.iter_mut().for_each(|value| *value /= count as f32);
    }
}

/// A sum for each distinct row, in the order in which they first came.
#[derive(Default)]
pub(super) struct RowSums {
    pub rows: Vec<usize>,
    pub values: Vec<f32>,
    starts: HashMap<usize, usize>,
}

impl RowSums {
    pub fn add(&mut self, rows: &[usize], values: &[f32]) {
        let Some(width) = values.len().checked_div(rows.len()) else { return };
        self.starts.reserve(rows.len());
        for (&row, values) in rows.iter().zip(values.chunks(width)) {
            match self.starts.entry(row) {
                hash_map::Entry::Occupied(start) => add(&mut self.values[*start.get()..], values),
                hash_map::Entry::Vacant(start) => {
                    start.insert(self.values.len());
                    self.rows.push(row);
                    self.values.extend(values);
                }
            }
        }
    }
}

/// The sum of some pushes.
#[derive(Default)]
pub(super) struct Batch {
    /// By parameter. A dense one has values, and no rows.
    pub sums: BTreeMap<usize, RowSums>,
    pub pushes: usize,
    /// That of the latest.
    pub rate: f32,
    /// The memory of dense gradients that have been sent, by parameter.
    spare: BTreeMap<usize, Vec<f32>>,
}

impl Batch {
    /// Each gradient comes with the number that `check` gave.
    pub fn add(&mut self, rate: f32, gradients: &[(usize, &Gradient)]) {
        (self.rate, self.pushes) = (rate, self.pushes + 1);
        for &(parameter, &Gradient { rows, values, .. }) in gradients {
            match (self.sums.entry(parameter), rows) {
                (entry, Some(rows)) => entry.or_default().add(rows, values),
                (btree_map::Entry::Occupied(mut sum), None) => {
                    add(&mut sum.get_mut().values, values)
                }
                (btree_map::Entry::Vacant(entry), None) => {
                    let mut copy = self.spare.remove(&parameter).unwrap_or_default();
                    values.clone_into(&mut copy);
                    entry.insert(RowSums::default()).values = copy;
                }
            }
        }
    }

    pub fn take_mean(&mut self) {
        self.sums.values_mut().for_each(|sum| divide(&mut sum.values, self.pushes));
    }

    pub fn clear(&mut self) {
        let dense = std::mem::take(&mut self.sums).into_iter().filter(|sum| sum.1.rows.is_empty());
        self.spare.extend(dense.map(|(parameter, sum)| (parameter, sum.values)));
        self.pushes = 0;
    }
}
