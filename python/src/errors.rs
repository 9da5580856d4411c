//! The library's errors as Python's, with the ranks at fault as attributes.

use pyo3::prelude::*;
use tierce::{Error, ErrorKind};

pyo3::import_exception!(torch.distributed, DistBackendError);

/// How many of a group's members an error's text lists.
const SHOWN: usize = 16;

/// The interface that a context belongs to, which decides the class of its errors.
#[derive(Clone, Copy, PartialEq)]
pub enum Front {
    PyTorch,
    /// `tierce.Context`, which must not import PyTorch.
    Arrays,
}

impl Front {
    pub fn exception(self, py: Python, error: &Error, members: &[usize]) -> PyErr {
        match self {
            Self::PyTorch => exception(py, error, members),
            Self::Arrays => own_error(py, error.to_string(), error.kind(), error.ranks()),
        }
    }

    /// For a call that cannot be made now.
    pub fn refusal(self, text: &str) -> PyErr {
        match self {
            Self::PyTorch => local_error(text),
            Self::Arrays => {
                Python::attach(|py| own_error(py, text.into(), ErrorKind::InvalidInput, &[]))
            }
        }
    }
}

fn own_error(py: Python, text: String, kind: ErrorKind, ranks: &[usize]) -> PyErr {
    let class = if kind == ErrorKind::InvalidInput { "InvalidInput" } else { "Error" };
    let module = py.import("tierce._arrays.errors");
    let made =
        module.and_then(|module| module.call_method1(class, (text, format!("{kind:?}"), ranks)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// An error of PyTorch's for which no other rank is at fault.
pub fn local_error(text: impl Into<String>) -> PyErr {
    Python::attach(|py| with_ranks(py, text.into(), &[], &[]))
}

/// `members` are the group's ranks in the world, or none for the world itself.
pub fn exception(py: Python, error: &Error, members: &[usize]) -> PyErr {
    let text = error.to_string().replace("(TIERCE_TIMEOUT)", "(the timeout of the group or call)");
    let in_world = |&rank: &usize| members.get(rank).copied().unwrap_or(rank);
    let global_ranks: Vec<_> = error.ranks().iter().map(in_world).collect();
    with_ranks(py, text + &postscript(members), error.ranks(), &global_ranks)
}

fn with_ranks(py: Python, text: String, ranks: &[usize], global_ranks: &[usize]) -> PyErr {
    let exception = DistBackendError::new_err(text);
    let value = exception.value(py);
    let set = value.setattr("ranks", ranks).and(value.setattr("global_ranks", global_ranks));
    set.err().unwrap_or(exception)
}

/// Says which group's ranks an error names, unless they have the same numbers in the world.
fn postscript(members: &[usize]) -> String {
    if members.iter().copied().eq(0..members.len()) {
        return String::new();
    }
    let last = members.len() - 1;
    let shown: Vec<_> = members.iter().take(SHOWN).map(usize::to_string).collect();
    let more = if members.len() > SHOWN { ", …" } else { "" };
    format!(" [in the group whose ranks 0 to {last} are the world's {}{more}]", shown.join(", "))
}
