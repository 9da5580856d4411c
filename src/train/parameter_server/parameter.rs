//! What the servers hold.

use super::Fill;

/// A parameter of `f32` that the servers hold. It starts as zeros.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) is_table: bool,
    pub(super) fill: Fill,
}

impl Parameter {
    /// One whose gradient is pushed whole.
    pub fn dense(name: impl Into<String>, shape: &[usize]) -> Self {
        Self { name: name.into(), shape: shape.into(), is_table: false, fill: Fill::Constant(0.0) }
    }

    /// An embedding table, whose gradient is pushed by row. A step leaves other rows, and their
    /// optimizer state, as they are.
    pub fn table(name: impl Into<String>, rows: usize, width: usize) -> Self {
        Self { is_table: true, ..Self::dense(name, &[rows, width]) }
    }

    /// With other first values.
    pub fn filled(self, fill: Fill) -> Self {
        Self { fill, ..self }
    }
}
