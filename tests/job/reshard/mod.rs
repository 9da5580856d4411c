//! Resharding: Paddle's folders and our own, and what the tests of other sources share.

#[cfg(feature = "cli")]
mod command;
mod hugging_face;
mod metadata;
#[expect(dead_code)]
#[path = "../../../examples/split_classifier.rs"]
mod split_classifier;

use crate::harness::{Job, given};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use safetensors::SafeTensors;
use std::{
    collections::{BTreeMap, HashMap},
    fs,
    ops::ControlFlow,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};
use tempfile::{TempDir, tempdir};
use tierce::{ErrorKind, ReshardOptions, Resharding, Result, Shard, f16};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/checkpoints");
const WEIGHT: &str = "dist@softmax@rank@00002.w_0";

type Files = BTreeMap<PathBuf, Vec<u8>>;

fn files(folder: impl AsRef<Path>) -> Files {
    let mut all = Files::new();
    for entry in folder.as_ref().read_dir().unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        match fs::read(entry.path()) {
            Ok(bytes) => drop(all.insert(name, bytes)),
            Err(_) => all.extend(files(entry.path()).into_iter().map(|(p, b)| (name.join(p), b))),
        }
    }
    all
}

fn paddles(name: &str) -> Files {
    files(Path::new(DATA).join(name))
}

/// A folder with `source` in it, and the paths of that and of a target.
fn laid_out(source: &Files) -> (TempDir, [PathBuf; 2]) {
    let folder = tempdir().unwrap();
    let paths = ["source", "target"].map(|name| folder.path().join(name));
    for (path, bytes) in source.iter().map(|(path, bytes)| (paths[0].join(path), bytes)) {
        fs::create_dir_all(path.parent().unwrap()).and(fs::write(path, bytes)).unwrap();
    }
    (folder, paths)
}

fn reshard(source: &Files, ranks: usize) -> Result<Files> {
    reshard_with(source, ranks, &ReshardOptions::default())
}

/// Checks that the source stays as it was, and that nothing is left but a whole target.
fn reshard_with(source: &Files, ranks: usize, options: &ReshardOptions) -> Result<Files> {
    let (folder, [from, to]) = laid_out(source);
    let outcome = Resharding::with_options(&from, &to, ranks, options)
        .and_then(|plan| plan.run().map(|()| plan.bytes()));
    assert!(files(from) == *source);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1 + usize::from(outcome.is_ok()));
    let bytes = outcome?;
    let target = files(to);
    assert_eq!(bytes, target.values().map(|bytes| bytes.len() as u64).sum::<u64>());
    Ok(target)
}

fn names(files: &Files) -> Vec<&str> {
    files.keys().map(|path| path.to_str().unwrap()).collect()
}

#[track_caller]
fn assert_invalid<T>(outcome: Result<T>, words: &str) {
    let error = outcome.map(drop).expect_err(words);
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words),
        "{error}"
    );
}

/// The safetensors file with these entries added to its metadata.
fn noted(file: &[u8], entries: &[(&str, &str)]) -> Vec<u8> {
    let mut metadata = metadata_of(file);
    metadata.extend(entries.iter().map(|&(key, value)| (key.into(), value.into())));
    safetensors::serialize(SafeTensors::deserialize(file).unwrap().tensors(), Some(metadata))
        .unwrap()
}

fn metadata_of(file: &[u8]) -> HashMap<String, String> {
    SafeTensors::read_metadata(file).unwrap().1.metadata().clone().unwrap_or_default()
}

fn varint(number: usize) -> Vec<u8> {
    match number {
        0..128 => vec![number as u8],
        _ => [vec![number as u8 | 128], varint(number >> 7)].concat(),
    }
}

fn tensor(code: u8, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|&size| [vec![16], varint(size)].concat());
    let message: Vec<_> = [8, code].into_iter().chain(sizes).collect();
    [&[0; 16][..], &(message.len() as u32).to_le_bytes(), &message, data].concat()
}

#[test]
fn paddles_folders_come_out_byte_for_byte_with_their_other_files() {
    let [mut four, mut three] = ["softmax-4", "softmax-3"].map(paddles);
    for stray in [
        ".DS_Store",
        "._dist@softmax@rank@00000.w_0",
        "dist@softmax@rank@00009.w_0.bak",
        "logs/a/1",
    ] {
        four.insert(stray.into(), stray.into());
        three.insert(stray.into(), stray.into());
    }
    for (files, ranks) in [(&mut four, 4), (&mut three, 3)] {
        let power = |rank| format!("dist@softmax@rank@{rank:05}.w_0_beta1_pow_acc_0").into();
        files.extend((0..ranks).map(|rank| (power(rank), tensor(5, &[1], &[1, 2, 3, 4]))));
    }
    assert!(reshard(&four, 3).unwrap() == three && reshard(&three, 4).unwrap() == four);
    assert!(reshard(&four, 4).unwrap() == four);
    let halves = paddles("arcface-4-f16");
    assert!(reshard(&reshard(&halves, 1).unwrap(), 4).unwrap() == halves);

    // With a level-of-detail table, and packed dimensions.
    let table = [&[0; 4][..], &1u64.to_le_bytes(), &3u64.to_le_bytes(), &[7; 3], &[0; 4]].concat();
    let weight = four.get_mut(Path::new(WEIGHT)).unwrap();
    weight.splice(..26, [&table[..], &[6, 0, 0, 0, 8, 5, 18, 2, 8, 10]].concat());
    assert!(reshard(&four, 3).unwrap() == three);
}

/// The same tensors for any number of ranks: as Paddle's files, or as ours.
fn made(seed: u64, [rows, classes]: [usize; 2], ranks: usize) -> Files {
    let types = [(0, 1), (1, 2), (2, 4), (3, 8), (4, 2), (5, 4), (6, 8), (20, 1), (21, 1), (22, 2)];
    let (code, size) = types[seed as usize / 2 % types.len()];
    let meta =
        format!(r#"{{"num_classes": {classes}, "pretrain_nranks": {ranks}, "emb_dim": {rows}}}"#);
    let mut all = Files::from([("meta.json".into(), meta.into())]);
    let ours = tempdir().unwrap();
    for rank in 0..ranks {
        let each = classes.div_ceil(ranks);
        let own = each * rank..classes.min(each * (rank + 1));
        let bytes = |rows| -> Vec<u8> {
            let places = (0..rows).flat_map(|row| {
                (row * classes + own.start) * size..(row * classes + own.end) * size
            });
            places.map(|place| (place % 251) as u8).collect()
        };
        let name = |ending| PathBuf::from(format!("dist@any@rank@{rank:05}.{ending}"));
        all.insert(name("w_0"), tensor(code, &[rows, own.len()], &bytes(rows)));
        all.insert(name("b_0"), tensor(code, &[own.len()], &bytes(1)));
        let mut shard = Shard::new(rank, ranks).unwrap();
        shard.insert("middle", &[rows, own.len(), size], Some(1), &bytes(rows)).unwrap();
        let places: Vec<_> = own.clone().map(|class| class as f64).collect();
        shard.insert("wide", &[own.len()], Some(0), &places).unwrap();
        shard.insert::<bool>("empty", &[0, own.len()], Some(1), &[]).unwrap();
        shard.insert("same", &[3], None, &[f16::ONE, f16::ZERO, f16::MAX]).unwrap();
        shard.set_metadata("step", seed).and(shard.save(&ours)).unwrap();
    }
    if seed.is_multiple_of(2) { all } else { files(ours) }
}

#[test]
fn any_chain_of_reshardings_has_the_right_shards_and_returns_to_the_first_bytes() {
    for seed in 0..44 {
        let mut random = fastrand::Rng::with_seed(seed);
        // The last four have rows too long for the buffer, or too many.
        let shape @ [_, classes] = match seed {
            40 | 41 => [2, 1_200_001],
            42 | 43 => [9000, 77],
            _ => [random.usize(1..6), random.usize(1..200)],
        };
        let works = |ranks: &usize| classes.div_ceil(*ranks) * (ranks - 1) < classes;
        let mut chain: Vec<_> =
            std::iter::repeat_with(|| random.usize(1..9)).filter(works).take(2).collect();
        chain.extend([1, chain[0]]);
        let mut folder = made(seed, shape, chain[0]);
        for &ranks in &chain[1..] {
            folder = reshard(&folder, ranks).unwrap();
            assert!(folder == made(seed, shape, ranks), "seed {seed}: {shape:?} through {chain:?}");
        }
    }
}

/// Each case gives a file new bytes, or removes it.
#[track_caller]
fn assert_refused<const N: usize>(source: &Files, cases: [(&str, Option<Vec<u8>>, &str); N]) {
    for (name, bytes, words) in cases {
        let mut source = source.clone();
        source.remove(Path::new(name));
        source.extend(bytes.map(|bytes| (name.into(), bytes)));
        let error = reshard(&source, 2).map(drop).unwrap_err();
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::InvalidInput && text.contains(name) && text.contains(words),
            "{text}"
        );
    }
}

#[test]
fn a_bad_folder_of_paddles_is_refused_with_the_file_and_the_cause() {
    let source = paddles("softmax-4");
    let weight = &source[Path::new(WEIGHT)];
    let patched = |at: usize, bytes: &[u8]| {
        Some([&weight[..at], bytes, &weight[at + bytes.len()..]].concat())
    };
    let meta = |ranks, classes| {
        Some(
            format!(r#"{{"pretrain_nranks": {ranks}, "emb_dim": 8, "num_classes": {classes}}}"#)
                .into(),
        )
    };
    assert_refused(
        &source,
        [
            (WEIGHT, None, "it is missing"),
            ("dist@softmax@rank@00007.w_0", Some(weight.clone()), "an extra shard"),
            ("dist@softmax@rank@2.w_0", Some(weight.clone()), "an extra shard"),
            (WEIGHT, Some(weight[..weight.len() - 1].into()), "it is truncated"),
            (WEIGHT, Some(Vec::new()), "it is truncated"),
            (WEIGHT, Some([&weight[..], &[0]].concat()), "it is too long"),
            (WEIGHT, Some(tensor(5, &[1 << 62, 1 << 62, 1 << 62], &[])), "it is truncated"),
            (
                WEIGHT,
                Some(tensor(5, &[10, 8], &[0; 320])),
                "its shape is [10, 8], but meta.json implies [8, 10]",
            ),
            (WEIGHT, patched(21, &[2]), "its type is i32, but rank 0's is f32"),
            (WEIGHT, patched(21, &[23]), "its type, 23, is unknown"),
            (WEIGHT, patched(4, &[255; 8]), "a count of tables"),
            (
                WEIGHT,
                patched(4, &[1, 0, 0, 0, 0, 0, 0, 0, 255, 255, 255, 255, 255]),
                "its header claims",
            ),
            (WEIGHT, patched(16, &[255; 4]), "a description of 4294967295"),
            ("meta.json", None, "it is missing"),
            ("meta.json", Some(b"{\"emb_dim\": 8}".into()), "it lacks \"pretrain_nranks\""),
            ("meta.json", Some(b"[".into()), "no JSON object"),
            ("meta.json", meta(0, 37), "expected a whole number from 1"),
            ("meta.json", meta(4, 38), "implies [8]"),
            ("meta.json", meta(9, 37), "with none"),
            ("meta.pickle", Some(Vec::new()), "pickled"),
            ("fc.pdparam", Some(Vec::new()), "pickled"),
            ("rank-00000.safetensors", Some(Vec::new()), "two kinds"),
        ],
    );
    for (ranks, words) in
        [(9, "work are 8 and 10"), (38, "works is 37"), (0, "expected 1 to 16384")]
    {
        assert!(reshard(&source, ranks).unwrap_err().to_string().contains(words));
    }
}

#[test]
fn a_bad_folder_of_shards_is_refused_with_the_file_and_the_cause() {
    let source = made(1, [2, 9], 3);
    let name = "rank-00001.safetensors";
    let own = &source[Path::new(name)];
    let other = |seed, shape, ranks| made(seed, shape, ranks).remove(Path::new(name));
    let mut changed = own.clone();
    changed[own.len() - 7] ^= 1;
    assert_refused(
        &source,
        [
            (name, None, "it is missing"),
            ("rank-00003.safetensors", Some(own.clone()), "an extra shard"),
            ("rank-00002.safetensors", Some(own.clone()), "it was saved by rank 1"),
            (name, Some(own[..own.len() - 1].into()), "it is truncated"),
            (name, Some(vec![255; 100]), "its header claims"),
            (name, other(1, [2, 9], 2), "one of 2 shards"),
            (name, other(21, [2, 9], 3), "its \"step\" is \"21\", but rank 0's is \"1\""),
            (name, other(1, [3, 9], 3), "its \"middle\" is [3, 3, 1] of U8"),
            (name, Some(changed), "its \"same\" differs from rank 0's"),
        ],
    );
    assert!(reshard(&source, 4).unwrap_err().to_string().contains("work are 3 and 5"));

    let (_folder, [path, _]) = laid_out(&source);
    let mut shard = Shard::load(&path, 1, 3).unwrap();
    assert_eq!(
        (shard.get::<f64>("wide", &[3]).unwrap(), shard.metadata("step")),
        (vec![3.0, 4.0, 5.0], Some("1"))
    );
    for (outcome, words) in [
        (Shard::load(&path, 3, 4).map(drop), "one of 3 shards, not 4: run `tierce reshard`"),
        (shard.get::<f32>("wide", &[3]).map(drop), "as [3] of F64: expected [3] of F32"),
        (shard.insert("new", &[2], None, &[0]), "1 values for a shape of [2]"),
        (shard.insert("new", &[1], Some(1), &[0]), "no axis 1"),
        (shard.insert("wide", &[1], None, &[0]), "a name that is taken"),
        (shard.set_metadata("tierce.rank", 0), "is taken"),
    ] {
        assert!(outcome.unwrap_err().to_string().contains(words), "{words}");
    }
}

#[test]
fn a_target_must_be_empty_and_apart_and_appears_only_when_it_is_whole() -> Result<()> {
    let (folder, [source, target]) = laid_out(&paddles("softmax-4"));
    let at = |name| folder.path().join(name);
    fs::create_dir(&target)
        .and(symlink(&source, at("link")))
        .and(fs::write(at("file"), ""))
        .unwrap();
    for (target, words) in [
        (at("."), "is not empty"),
        (at("file"), "cannot be the target"),
        (at("link/new/deeper"), "overlaps the source"),
        (at("new/../source"), "overlaps the source"),
    ] {
        assert!(
            Resharding::new(&source, target, 3).unwrap_err().to_string().contains(words),
            "{words}"
        );
    }
    let plan = Resharding::new(&source, &target, 3)?;
    let stopped = plan.run_with(|done| {
        assert!(
            files(&target).is_empty()
                && plan.run().unwrap_err().to_string().contains("another process")
        );
        if done < plan.bytes() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    assert!(stopped.unwrap_err().kind() == ErrorKind::Aborted && !at(".target.partial").exists());
    // What a kill leaves.
    fs::create_dir(at(".target.partial"))
        .and(fs::write(at(".target.partial/meta.json"), ""))
        .unwrap();
    plan.run()?;
    assert!(files(&target) == paddles("softmax-3") && !at(".target.partial").exists());
    Ok(())
}

#[test]
fn a_write_that_fails_leaves_nothing_behind() {
    let (folder, [source, _]) = laid_out(&paddles("softmax-4"));
    let plan = Resharding::new(&source, folder.path().join("new/target"), 3).unwrap();
    fs::write(source.join(WEIGHT), "").unwrap();
    let error = plan.run().unwrap_err().to_string();
    assert!(error.contains(&format!("{WEIGHT}\" cannot be read")), "{error}");
    assert!(!folder.path().join("new").exists());
}

#[test]
fn a_shard_past_the_file_size_limit_is_refused_and_the_process_lives() {
    let job = Job::of(|_| {
        let mut shard = Shard::new(0, 1)?;
        shard.insert("weight", &[1000], Some(0), &[0.5f32; 1000])?;
        let folder = tempdir().unwrap();
        let usual = getrlimit(Resource::Fsize);
        setrlimit(Resource::Fsize, Rlimit { current: Some(4000), ..usual }).unwrap();
        let outcome = shard.save(&folder);
        setrlimit(Resource::Fsize, usual).unwrap();
        let error = outcome.unwrap_err().to_string();
        assert!(error.ends_with("the file size limit (`ulimit -f`) is 4000"), "{error}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        Ok(())
    });
    job.on(&[1]).succeeds();
}

#[test]
fn permissions_and_a_link_that_leads_nowhere_are_kept() -> std::io::Result<()> {
    let (_folder, [source, target]) = laid_out(&paddles("softmax-4"));
    let set = |path: PathBuf, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode));
    source.read_dir()?.try_for_each(|entry| set(entry?.path(), 0o600))?;
    symlink("gone", source.join("latest")).and(fs::create_dir(&target))?;
    set(target.clone(), 0o700)?;
    Resharding::new(&source, &target, 3).unwrap().run().unwrap();
    let mode = |name| target.join(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["", WEIGHT, "fc_0.w_0"].map(mode), [0o700, 0o600, 0o600]);
    assert_eq!(target.join("latest").read_link()?, Path::new("gone"));
    Ok(())
}

#[test]
fn a_split_classifier_resumes_on_fewer_ranks_with_the_same_losses() {
    let job = Job::of(|ctx| {
        let from = Some(PathBuf::from(given("FROM"))).filter(|from| from.exists());
        let [before, after] = split_classifier::train(&ctx, given("TO").as_ref(), from.as_deref())?;
        println!("losses: {before} {after} ");
        Ok(())
    });
    let folder = tempdir().unwrap();
    let at = |name| folder.path().join(name).display().to_string();
    let losses = |nodes: &[usize], from, to| -> Vec<f32> {
        let printed = job.on(nodes).with("FROM", at(from)).with("TO", at(to)).succeeds().remove(0);
        printed
            .split_once("losses: ")
            .unwrap()
            .1
            .split(' ')
            .take(2)
            .map(|n| n.parse().unwrap())
            .collect()
    };
    let first = losses(&[2, 2], "none", "four");
    Resharding::new(at("four"), at("three"), 3).unwrap().run().unwrap();
    let [stayed, moved] = [losses(&[2, 2], "four", "a"), losses(&[2, 1], "three", "b")];
    assert!(first[1] < first[0] / 2.0 && moved[1] < moved[0]);
    assert!(
        (moved[0] - first[1]).abs() < 1e-5 && (moved[1] - stayed[1]).abs() < 1e-5,
        "{moved:?} {stayed:?}"
    );
}
