//! Splitting a Hugging Face model, and joining shards into one.

use super::{
    Files, assert_invalid, files, laid_out, made, metadata_of, names, noted, paddles, reshard,
    reshard_with,
};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use std::{collections::BTreeMap, fs, os::unix::fs::symlink, path::Path};
use tierce::{CheckpointFormat, ReshardOptions, Resharding, Shard};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";
const SPLITS: [(&str, i64); 4] =
    [("h.*.up.weight", -1), ("*.bias", 0), ("packed", 1), ("empty", 0)];

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn model() -> Tensors {
    let all: [(&str, Dtype, &[usize]); 9] = [
        ("embedding", Dtype::F32, &[5, 4]),
        ("empty", Dtype::F16, &[0, 3]),
        ("h.0.bias", Dtype::F8_E4M3, &[10]),
        ("h.0.up.weight", Dtype::BF16, &[4, 10]),
        ("h.1.bias", Dtype::F8_E4M3, &[10]),
        ("h.1.up.weight", Dtype::BF16, &[4, 10]),
        ("packed", Dtype::F4, &[3, 12]),
        ("phase", Dtype::C64, &[5]),
        ("step", Dtype::I64, &[]),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let filled = all.map(|(name, dtype, shape)| {
        let mut data = vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8];
        random.fill(&mut data);
        (name.into(), (dtype, shape.into(), data))
    });
    filled.into()
}

fn saved(tensors: &Tensors) -> Vec<u8> {
    let views = tensors.iter().map(|(name, (dtype, shape, data))| {
        (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    safetensors::serialize(views, Some([("author".into(), "me".into())].into())).unwrap()
}

fn loaded(file: &[u8]) -> Tensors {
    let views = SafeTensors::deserialize(file).unwrap().tensors().into_iter();
    views
        .map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into())))
        .collect()
}

/// Loads a folder as `from_pretrained` does.
pub fn tensors_of(folder: &Files) -> Tensors {
    if let Some(file) = folder.get(Path::new(SINGLE)) {
        return loaded(file);
    }
    let index: Value = serde_json::from_slice(&folder[Path::new(INDEX)]).unwrap();
    let places = index["weight_map"].as_object().unwrap().iter();
    let load = |(name, file): (&String, &Value)| {
        loaded(&folder[Path::new(file.as_str().unwrap())]).remove_entry(name).unwrap()
    };
    places.map(load).collect()
}

pub fn in_one_file() -> Files {
    Files::from([(SINGLE.into(), saved(&model())), ("config.json".into(), "{}".into())])
}

/// The model in two files, with an index that `edit` may change.
fn indexed(edit: impl FnOnce(&mut Value)) -> Files {
    let mut first = model();
    let second = first.split_off("h.1");
    let mut index = json!({"metadata": {"total_size": 1, "total_parameters": 200}});
    let mut folder = Files::from([("config.json".into(), "{}".into())]);
    for (file, tensors) in [(FIRST, first), (SECOND, second)] {
        for name in tensors.keys() {
            index["weight_map"][name] = file.into();
        }
        folder.insert(file.into(), saved(&tensors));
    }
    edit(&mut index);
    folder.insert(INDEX.into(), index.to_string().into());
    folder
}

fn splitting(splits: &[(&str, i64)]) -> ReshardOptions {
    let mut options = ReshardOptions::default();
    options.splits = splits.iter().map(|&(pattern, axis)| (pattern.into(), axis)).collect();
    options
}

fn writing(format: CheckpointFormat) -> ReshardOptions {
    let mut options = ReshardOptions::default();
    options.format = Some(format);
    options
}

/// Checks each rank's tensors against the model's columns.
#[track_caller]
fn assert_shards(shards: &Files, ranks: usize) {
    for rank in 0..ranks {
        let mut expected = model();
        for (name, (dtype, shape, data)) in &mut expected {
            if name.starts_with("h.") || name == "packed" {
                let width = shape.last_mut().unwrap();
                let own = Shard::share(*width, rank, ranks);
                let bytes = |columns| columns * dtype.bitsize() / 8;
                let rows = data.chunks(bytes(*width));
                *data =
                    rows.flat_map(|row| row[bytes(own.start)..bytes(own.end)].to_vec()).collect();
                *width = own.len();
            }
        }
        assert_eq!(loaded(&shards[Path::new(&format!("rank-{rank:05}.safetensors"))]), expected);
    }
}

#[test]
fn a_model_is_split_resharded_and_joined_into_the_same_tensors() {
    let with_index = ["config.json", "model-00001-of-00001.safetensors", INDEX];
    for (source, joined_names) in
        [(in_one_file(), &["config.json", SINGLE][..]), (indexed(|_| ()), &with_index)]
    {
        let three = reshard_with(&source, 3, &splitting(&SPLITS)).unwrap();
        assert_eq!(three.len(), 4);
        assert_shards(&three, 3);
        let two = reshard(&three, 2).unwrap();
        assert_shards(&two, 2);
        assert_shards(&reshard_with(&two, 1, &writing(CheckpointFormat::Shards)).unwrap(), 1);

        let joined = reshard(&two, 1).unwrap();
        assert_eq!(names(&joined), joined_names);
        assert_eq!(tensors_of(&joined), model());
        let metadata = [("author".into(), "me".into()), ("format".into(), "pt".into())];
        assert_eq!(metadata_of(&joined[Path::new(joined_names[1])]), metadata.into());
    }
}

#[test]
fn a_large_model_is_joined_into_several_files_whose_index_keeps_what_the_old_one_said() {
    let shards = reshard_with(&indexed(|_| ()), 2, &splitting(&SPLITS)).unwrap();
    let mut options = ReshardOptions::default();
    options.max_file_size = Some(180);
    let joined = reshard_with(&shards, 1, &options).unwrap();
    assert_eq!(names(&joined), ["config.json", FIRST, SECOND, INDEX]);
    assert_eq!(tensors_of(&joined), model());
    let index: Value = serde_json::from_slice(&joined[Path::new(INDEX)]).unwrap();
    assert_eq!(index["metadata"], json!({"total_size": 326, "total_parameters": 200}));
}

#[test]
fn a_trainers_shards_become_a_model_only_when_that_is_asked_for() {
    let mut source = made(1, [2, 9], 3);
    source.insert(SINGLE.into(), "older".into());
    let one = reshard(&source, 1).unwrap();
    assert_eq!(names(&one), [SINGLE, "rank-00000.safetensors"]);
    let mut options = writing(CheckpointFormat::HuggingFace);
    // The older file would then hide the index from a loader.
    options.max_file_size = Some(80);
    let joined = reshard_with(&source, 1, &options).unwrap();
    assert_eq!(names(&joined), [FIRST, SECOND, INDEX]);
    assert_eq!(tensors_of(&joined), loaded(&one[Path::new("rank-00000.safetensors")]));
}

#[test]
fn the_source_may_be_links_into_a_cache_or_the_one_file_or_the_index() {
    for (source, file) in [(in_one_file(), SINGLE), (indexed(|_| ()), INDEX)] {
        let expected = reshard_with(&source, 2, &splitting(&SPLITS)).unwrap();
        let (folder, [_, target]) = laid_out(&source);
        let snapshot = folder.path().join("snapshot");
        fs::create_dir(&snapshot).unwrap();
        for name in source.keys() {
            symlink(Path::new("../source").join(name), snapshot.join(name)).unwrap();
        }
        let plan =
            |from: &Path, to: &Path| Resharding::with_options(from, to, 2, &splitting(&SPLITS));
        plan(&snapshot, &target).unwrap().run().unwrap();
        assert!(files(&target) == expected && !target.join("config.json").is_symlink());

        fs::write(snapshot.join("unrelated"), "").unwrap();
        plan(&snapshot.join(file), &snapshot.join("beside")).unwrap().run().unwrap();
        assert!(files(snapshot.join("beside")) == expected);

        fs::remove_file(folder.path().join("source").join(file)).unwrap();
        assert_invalid(plan(&snapshot, &folder.path().join("new")), "leads to no file");
    }
}

#[test]
fn weights_of_another_name_get_it_back() {
    for name in ["adapter_model.safetensors", "model.fp16.safetensors"] {
        let source = Files::from([(name.into(), saved(&model()))]);
        let shards = reshard_with(&source, 2, &splitting(&SPLITS)).unwrap();
        assert_eq!(loaded(&reshard(&shards, 1).unwrap()[Path::new(name)]), model());
    }
}

#[test]
fn other_forms_of_the_weights_are_left_out_and_all_else_is_copied() {
    let mut source = in_one_file();
    let kept = ["2_Dense/model.safetensors", "model-head.safetensors", "training_args.bin"];
    let dropped = [
        ".git/lfs/a",
        "model.fp16.safetensors",
        "onnx/model.onnx",
        "pytorch_model.bin",
        "tf_model.h5",
        FIRST,
        INDEX,
    ];
    source.extend(kept.iter().chain(&dropped).map(|&name| (name.into(), name.into())));
    let mut shards = reshard_with(&source, 2, &splitting(&SPLITS)).unwrap();
    assert_shards(&shards, 2);
    for name in kept {
        assert_eq!(shards.remove(Path::new(name)).unwrap(), name.as_bytes());
    }
    assert_eq!(names(&shards), ["config.json", "rank-00000.safetensors", "rank-00001.safetensors"]);
}

#[test]
fn options_that_cannot_be_followed_are_refused() {
    let source = in_one_file();
    for (splits, ranks, words) in [
        (&[][..], 1, "--split PATTERN=AXIS"),
        (&[], 99, "None of those has an axis that gives each of 99 ranks a part"),
        (&[("up.weight", 0)], 2, "matches no tensor"),
        (
            &[("h.*", 0), ("*.weight", 1)],
            2,
            "'h.*=0' and --split '*.weight=1' give \"h.0.up.weight\"",
        ),
        (&[("*", 0)], 2, "\"step\", whose shape [] has no axis 0"),
        (&[("embedding", -3)], 2, "has no axis -3"),
        (&[("embedding", 1)], 5, "the nearest count that works is 4"),
        (&[("packed", 1)], 4, "in the middle of a byte"),
    ] {
        assert_invalid(reshard_with(&source, ranks, &splitting(splits)), words);
    }
    let agreeing = splitting(&[("h.*", -1), ("*.weight", 1), ("packed", 1)]);
    let shards = reshard_with(&source, 2, &agreeing).unwrap();
    assert_shards(&shards, 2);
    assert_invalid(reshard_with(&shards, 3, &agreeing), "already say how they are split");
    assert_invalid(reshard_with(&paddles("softmax-4"), 2, &agreeing), "are for safetensors");
    let joining = writing(CheckpointFormat::HuggingFace);
    assert_invalid(reshard_with(&shards, 2, &joining), "expected --ranks 1");
    let mut sized = ReshardOptions::default();
    sized.max_file_size = Some(100);
    assert_invalid(reshard_with(&shards, 3, &sized), "--max-file-size is for");
}

#[test]
fn an_index_that_is_wrong_about_its_files_is_refused() {
    for (name, file, words) in [
        ("step", "../model.safetensors", "expected a file inside its folder"),
        ("step", "/model.safetensors", "expected a file inside its folder"),
        ("step", "gone.safetensors", "gone.safetensors\": it is missing"),
        ("step", FIRST, "00002-of-00002.safetensors\" holds it"),
        ("extra", FIRST, "which lacks it"),
    ] {
        let source = indexed(|index| index["weight_map"][name] = file.into());
        assert_invalid(reshard_with(&source, 2, &splitting(&SPLITS)), words);
    }
    let source = indexed(|index| drop(index["weight_map"].as_object_mut().unwrap().remove("step")));
    assert_invalid(reshard_with(&source, 2, &splitting(&SPLITS)), "it lacks \"step\", which");
    let source = indexed(|index| index["weight_map"]["step"] = format!("./{SECOND}").into());
    assert_shards(&reshard_with(&source, 2, &splitting(&SPLITS)).unwrap(), 2);
}

#[test]
fn a_folder_without_a_usable_model_is_refused_with_what_it_holds() {
    let file = saved(&model());
    let only = |name: &str, bytes: &[u8]| Files::from([(name.into(), bytes.into())]);
    let mut two_models = only("a.safetensors", &file);
    two_models.insert("b.safetensors".into(), file.clone());
    let mut two_authors = indexed(|_| ());
    let second = two_authors.get_mut(Path::new(SECOND)).unwrap();
    *second = noted(second, &[("author", "you")]);
    for (source, words) in [
        (only("pytorch_model.bin", b""), "pickled"),
        (only(SINGLE, b"version https://git-lfs"), "git lfs pull"),
        (only(SINGLE, &file[..file.len() - 1]), "it is truncated"),
        (only(SINGLE, &saved(&Tensors::new())), "it holds no tensor"),
        (only(SINGLE, &noted(&file, &[("tierce.rank", "0")])), "a shard must have a name like"),
        (only(FIRST, &file), "only a part of a model"),
        (only(INDEX, b"{}"), "missing field `weight_map`"),
        (only("snapshots/1/model.safetensors", &file), "snapshots/1\" as the source"),
        (two_models, "several models"),
        (two_authors, "its \"author\" is \"you\", but an earlier file's is \"me\""),
    ] {
        assert_invalid(reshard_with(&source, 2, &splitting(&SPLITS)), words);
    }
}
