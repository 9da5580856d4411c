//! What a checkpoint says about itself is used or refused, and never becomes wrong.

use super::{Files, assert_invalid, laid_out, made, noted, paddles, reshard};
use std::path::Path;
use tierce::{Resharding, Shard};

/// Three shards, with these entries in the metadata of each.
fn shards_with(entries: &[(&str, &str)]) -> Files {
    made(1, [2, 9], 3).into_iter().map(|(name, file)| (name, noted(&file, entries))).collect()
}

#[test]
fn a_shards_axis_may_count_from_the_end_and_its_numbers_may_be_floats() {
    let source = shards_with(&[
        ("tierce.axis.wide", "-1"),
        ("tierce.axis.middle", "-2"),
        ("tierce.ranks", "3.0"),
    ]);
    assert!(reshard(&source, 2).unwrap() == made(1, [2, 9], 2));
}

#[test]
fn metadata_that_cannot_be_used_is_refused() {
    for (key, value, words) in [
        ("tierce.axis.wide", "-2", "\"-2\", which is no axis of the shape [3]"),
        ("tierce.axis.wide", "0.5", "no axis"),
        ("tierce.ranks", "-3", "expected a whole number from 1 to 16384"),
        ("tierce.hugging_face.weights", "../model.safetensors", "expected a name like"),
        ("tierce.hugging_face.index", "[]", "no JSON object"),
        ("tierce.hugging_face.index", "{}", "without \"tierce.hugging_face.weights\""),
    ] {
        let source = shards_with(&[(key, value)]);
        assert_invalid(reshard(&source, 2), words);
        let (_folder, [path, _]) = laid_out(&source);
        assert_invalid(Shard::load(path, 1, 3), words);
    }
    let mut source = made(1, [2, 9], 3);
    let last = source.get_mut(Path::new("rank-00002.safetensors")).unwrap();
    *last = noted(last, &[("tierce.hugging_face.weights", "model.safetensors")]);
    assert_invalid(reshard(&source, 2), "but rank 0's is missing");
}

#[test]
fn a_misspelt_key_stops_a_resharding_but_its_shard_still_loads() {
    for (key, words) in [
        ("tierce.axis.wied", "it has no tensor \"wied\""),
        ("tierce.axes.same", "\"tierce.axes.same\", which this release does not know"),
    ] {
        let source = shards_with(&[(key, "0")]);
        assert_invalid(reshard(&source, 2), words);
        let (_folder, [path, _]) = laid_out(&source);
        assert_eq!(Shard::load(path, 1, 3).unwrap().metadata(key), Some("0"));
    }
}

#[test]
fn a_list_of_the_old_shards_is_left_out_and_reported() {
    for (mut source, mut expected, shard) in [
        (made(1, [2, 9], 3), made(1, [2, 9], 2), "rank-00002.safetensors"),
        (paddles("softmax-4"), paddles("softmax-4"), "dist@softmax@rank@00003.w_0"),
    ] {
        let ranks = if shard.starts_with("rank") { 2 } else { 4 };
        for (name, text) in [
            ("train.log", format!("saved {shard}")),
            ("class_index.json", "{}".into()),
            ("settings.yaml", "read: meta.json".into()),
        ] {
            source.insert(name.into(), text.clone().into());
            expected.insert(name.into(), text.into());
        }
        let index = format!(r#"{{"weight_map": {{"wide": "{shard}"}}}}"#);
        source.insert("model.safetensors.index.json".into(), index.into());
        source.insert("parts.JSON".into(), format!("[{shard:?}]").into());
        source.insert("SHA256SUMS".into(), format!("01ab  ./{shard}").into());
        assert!(reshard(&source, ranks).unwrap() == expected);

        let (_folder, [from, to]) = laid_out(&source);
        let plan = Resharding::new(from, to, ranks).unwrap();
        let left_out: Vec<_> = plan.left_out().map(|(path, _)| path).collect();
        assert_eq!(
            left_out,
            ["SHA256SUMS", "model.safetensors.index.json", "parts.JSON"].map(Path::new)
        );
    }
}
