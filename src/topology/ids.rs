//! The names of processes and contexts, which hold across a whole job.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A process's place in the job's address table. It keeps it for life, whatever its ranks are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ProcessId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ContextId(pub u64);

impl ContextId {
    /// The context of all the processes that formed the job.
    pub(crate) const WORLD: Self = Self(0);

    /// Returns a name that every rank works out alike, from this one and some numbers.
    pub(crate) fn derive(self, numbers: impl IntoIterator<Item = usize>) -> Self {
        let mut hash = Sha256::new_with_prefix(self.0.to_le_bytes());
        for number in numbers {
            hash.update(number.to_le_bytes());
        }
        Self(bytemuck::pod_read_unaligned(&hash.finalize()[..8]))
    }
}
