//! What a user may choose about a resharding, apart from the number of ranks.

/// The form in which a [`Resharding`](crate::Resharding) writes safetensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckpointFormat {
    /// A [`Shard`](crate::Shard) for each rank.
    Shards,
    /// Whole tensors, in a folder that `from_pretrained` loads. The number of ranks must be 1.
    HuggingFace,
}

/// Settings for [`Resharding::with_options`](crate::Resharding::with_options). Each is also a flag
/// of `tierce reshard`.
///
/// ```no_run
/// let mut options = tierce::ReshardOptions::default();
/// options.splits.push(("*.mlp.c_fc.weight".into(), -1));
/// tierce::Resharding::with_options("distilgpt2", "for-4", 4, &options)?.run()?;
/// # Ok::<(), tierce::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReshardOptions {
    /// `--split`: which tensors of a Hugging Face model are split, as patterns of names, each with
    /// an axis. In a pattern, `*` stands for any text and `?` for one character. A negative axis
    /// counts from the end. Every rank gets the other tensors whole.
    pub splits: Vec<(String, i64)>,
    /// `--format`: what the target holds. By default that is shards, but shards that were split from
    /// a Hugging Face model become such a model again when they are joined for one rank.
    pub format: Option<CheckpointFormat>,
    /// `--max-file-size`: the most bytes of tensors in one file of a Hugging Face target, by default
    /// 5 GiB. A larger tensor gets a file to itself.
    pub max_file_size: Option<u64>,
}
