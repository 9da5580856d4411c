//! `tierce reshard`: its flags, what it prints, and signals.

use super::{
    files,
    hugging_face::{in_one_file, tensors_of},
    laid_out, made, names,
};
use crate::harness::{Process, clean_command, eventually};
use rustix::process::Signal;
use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};
use tempfile::{TempDir, tempdir};

const TIERCE: &str = env!("CARGO_BIN_EXE_tierce");

/// Runs a line as a user would type it in `folder`.
fn typed(folder: &Path, line: &str) -> Process {
    let commands = Path::new(TIERCE).parent().unwrap().display();
    let path = format!("{commands}:{}", std::env::var("PATH").unwrap());
    Process::start(clean_command("sh").args(["-c", line]).env("PATH", path).current_dir(folder))
}

#[test]
fn the_command_writes_nothing_in_a_dry_run_or_past_the_file_size_limit() {
    let (folder, paths) = laid_out(&made(0, [100, 100], 4));
    let run = |before: &str, flags: &str| {
        let line = format!("{before} exec \"$0\" reshard \"$@\" {flags}");
        let mut shell = clean_command("sh");
        let (status, text) =
            Process::start(shell.args(["-c", &line, env!("CARGO_BIN_EXE_tierce")]).args(&paths))
                .end();
        (status.code(), folder.path().read_dir().unwrap().count(), text)
    };
    let (code, entries, text) = run("", "--ranks 2 --dry-run");
    assert_eq!((code, entries), (Some(0), 1));
    for words in [
        "for 4 ranks: 100 dimensions × 100 classes",
        "[100, 100] of bool",
        "5026  dist@any@rank@00001.w_0",
    ] {
        assert!(text.contains(words), "{text}");
    }
    let (code, entries, text) = run("ulimit -f 4;", "--ranks 2");
    assert!((code, entries) == (Some(1), 1) && text.contains("w_0\": File too large"), "{text}");
    assert!(text.contains("5026 bytes, and the file size limit (`ulimit -f`) is"), "{text}");
    let log = tempfile::NamedTempFile::new().unwrap();
    log.as_file().set_len(4096).unwrap();
    let (code, _, text) = run("ulimit -f 4;", &format!("--ranks 2 --dry-run >>{:?}", log.path()));
    assert!(code == Some(1) && text.contains("File too large"), "{text}");
    assert!(run("", "--ranks 2").0 == Some(0) && files(&paths[1]) == made(0, [100, 100], 2));
}

#[test]
fn the_error_without_flags_ends_in_a_command_that_works() {
    let mut source = in_one_file();
    source.insert("tf_model.h5".into(), "old".into());
    let (folder, [from, _]) = laid_out(&source);
    fs::rename(from, folder.path().join("it's mine")).unwrap();
    let run = |line: &str, code| {
        let (status, text) = typed(folder.path(), line).end();
        assert_eq!(status.code(), Some(code), "{text}");
        text
    };
    assert!(run("tierce reshard \"it's mine\" shards", 2).contains("--split <PATTERN=AXIS>"));
    let error = run("tierce reshard \"it's mine\" shards --ranks 3", 1);
    assert!(error.contains("\n  h.*.up.weight: [4, 10] of BF16, 2 times\n"), "{error}");
    let line = error.lines().last().unwrap();
    assert!(line.ends_with("--ranks 3 --split 'h.*.up.weight=1'"), "{line}");

    let plan = run(&format!("{line} --split '*.bias=-1' --dry-run"), 0);
    for words in ["h.1.bias: [10] of F8_E4M3, split along axis 0", "\"tf_model.h5\" is left out"] {
        assert!(plan.contains(words), "{plan}");
    }
    assert!(!folder.path().join("shards").exists());
    assert!(run(line, 0).contains("left out \"tf_model.h5\": it holds the weights"));
    run("tierce reshard shards joined --ranks 1 --format hugging-face --max-file-size 300", 0);
    let joined = files(folder.path().join("joined"));
    assert!(names(&joined).contains(&"model-00002-of-00002.safetensors"), "{:?}", names(&joined));
    assert_eq!(tensors_of(&joined), tensors_of(&source));
    assert!(
        run("tierce reshard shards new --ranks 2 --split weight", 2).contains("number of an axis")
    );
}

/// A model of 1 GiB that takes no room on the disk. Its rows are so short that it is slow to split.
fn slow_model() -> TempDir {
    let folder = tempdir().unwrap();
    let header =
        r#"{"w": {"dtype": "U8", "shape": [536870912, 2], "data_offsets": [0, 1073741824]}}"#;
    let mut file = File::create(folder.path().join("model.safetensors")).unwrap();
    file.write_all(&(header.len() as u64).to_le_bytes()).unwrap();
    file.write_all(header.as_bytes()).unwrap();
    file.set_len(8 + header.len() as u64 + (1 << 30)).unwrap();
    folder
}

/// Splits the slow model with 24 MiB of memory, of which the threads' stacks take 8.
fn start_splitting(folder: &TempDir, wrapper: &str) -> Process {
    let command = "tierce reshard model.safetensors new/shards --ranks 2 --split w=1";
    typed(folder.path(), &format!("ulimit -d 24576; exec env --default-signal {wrapper} {command}"))
}

/// Waits until rank 0's shard has more than `bytes`, and returns its size.
fn await_more(folder: &TempDir, process: &Process, bytes: u64) -> u64 {
    let shard = folder.path().join("new/.shards.partial/rank-00000.safetensors");
    eventually("a shard to grow", || {
        assert_eq!(process.text(), "");
        Some(shard.metadata().ok()?.len()).filter(|&len| len > bytes)
    })
}

#[track_caller]
fn assert_stops(folder: &TempDir, process: Process, signal: Signal) {
    process.signal(signal);
    let (status, text) = process.end();
    assert!(status.code() == Some(1) && text.contains("called off"), "{signal:?}: {status} {text}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1, "{signal:?}");
}

#[test]
fn a_signal_leaves_nothing_behind() {
    let folder = slow_model();
    let stops = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
    for signal in stops.into_iter().chain([Signal::USR1, Signal::USR2, Signal::ALARM, Signal::XCPU])
    {
        let process = start_splitting(&folder, "");
        await_more(&folder, &process, 0);
        assert_stops(&folder, process, signal);
    }
}

#[test]
fn under_nohup_the_command_goes_on_after_a_hangup_and_its_memory_stays_small() {
    let folder = slow_model();
    let process = start_splitting(&folder, "nohup");
    let written = await_more(&folder, &process, 0);
    process.signal(Signal::HUP);
    await_more(&folder, &process, written + (32 << 20));
    assert_stops(&folder, process, Signal::TERM);
}
