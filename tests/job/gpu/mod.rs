//! The real device code, against the mock. With `TEST_ON_GPU` set to the number of GPUs, it runs
//! against the real libraries.
#![allow(unsafe_code)]

mod captures;
mod compute;
mod failures;
mod lost_ranks;
mod messages;
mod queueing;
mod results;
mod streams;
mod traffic;

pub use compute::Computed;

use crate::harness::{Job, given, skip};
use cudarc::driver::sys;
use std::{ffi::CStr, process::Command, sync::LazyLock};
use tempfile::TempDir;

/// No test puts more ranks on a node, or in a job.
const MAX_NODE_RANKS: usize = 4;
const MAX_RANKS: usize = 8;

fn on_real_gpu() -> bool {
    !given("TEST_ON_GPU").is_empty()
}

/// Says so if the test cannot run.
fn needs_mock() -> bool {
    if on_real_gpu() {
        skip("only the mock can show this");
    }
    on_real_gpu()
}

static MOCK_LIBRARY: LazyLock<String> = LazyLock::new(|| {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/mock-gpu");
    let output = Command::new(script).args(["printenv", "MOCK_GPU_LIBRARY"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
});

/// The libraries that a job's ranks find. The mock's work is lazy, unless a job says otherwise.
pub struct Machine {
    folder: TempDir,
    is_complete: bool,
}

impl Machine {
    pub fn new() -> Self {
        Self::lacking(&[])
    }

    /// A file that is no library stops the loader from looking further.
    fn lacking(missing: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in ["libcuda.so", "libcuda.so.1", "libnccl.so.2"] {
            if missing.iter().any(|missing| name.starts_with(missing)) {
                std::fs::write(folder.path().join(name), "").unwrap();
            } else if !on_real_gpu() {
                std::os::unix::fs::symlink(&*MOCK_LIBRARY, folder.path().join(name)).unwrap();
            }
        }
        Self { folder, is_complete: missing.is_empty() }
    }

    pub fn variables(&self) -> [(&str, String); 5] {
        let folder = self.folder.path().display().to_string();
        let path = [folder.clone(), given("LD_LIBRARY_PATH")].join(":");
        [
            ("LD_LIBRARY_PATH", path.trim_end_matches(':').into()),
            // Under `scripts/mock-gpu`, the preloaded mock would replace a missing library.
            ("LD_PRELOAD", if self.is_complete { given("LD_PRELOAD") } else { String::new() }),
            ("MOCK_GPU_FOLDER", folder),
            ("MOCK_GPU_LAZY", "1".into()),
            ("MOCK_GPU_STRICT", "1".into()),
        ]
    }

    pub fn runs(&self, job: &Job) -> Job {
        let job = self
            .variables()
            .into_iter()
            .fold(job.clone(), |job, (name, value)| job.with(name, value));
        let has_few_gpus =
            given("TEST_ON_GPU").parse().is_ok_and(|gpus: usize| gpus < MAX_NODE_RANKS);
        if has_few_gpus { with_host_ids(&job) } else { job }
    }
}

/// Lets ranks share a GPU under NCCL, which then takes each for a machine of its own.
fn with_host_ids(job: &Job) -> Job {
    let job = job.with("NCCL_SOCKET_IFNAME", "lo");
    (0..MAX_RANKS).fold(job, |job, rank| job.with_on(rank, "NCCL_HOSTID", format!("rank{rank}")))
}

/// The values of `MOCK_GPU_LAZY` to run with: work that waits to be asked for, and work that does not.
fn each_way() -> &'static [u8] {
    if on_real_gpu() { &[0] } else { &[1, 0] }
}

/// The job must succeed each way, and no rank may fall back on staging or waiting on the host.
#[track_caller]
pub fn succeeds_each_way(job: &Job) {
    for lazy in each_way() {
        let printed = Machine::new().runs(&job.again()).with("MOCK_GPU_LAZY", lazy).succeeds();
        for fallback in ["staging through the host", "every call will hold the host"] {
            assert!(!printed.concat().contains(fallback), "{printed:?}");
        }
    }
}

/// How often the mock has seen a call, or one of its sums.
fn mock_count(what: &CStr) -> i64 {
    mock("mock_count", what.as_ptr()).unwrap()
}

/// Calls one of the mock's own functions. On a real GPU there are none.
fn mock<A, R>(name: &str, argument: A) -> Option<R> {
    // SAFETY: all of them take at most one word, and callers name their result's type.
    unsafe {
        sys::culib().get::<extern "C" fn(A) -> R>(name).ok().map(|function| function(argument))
    }
}
