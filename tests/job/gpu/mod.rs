//! The real device code, against the stand-ins or, with `TEST_ON_GPU=1`, the real libraries.
#![allow(unsafe_code)]

mod failures;
mod results;
mod streams;

use crate::{
    harness::{Job, given, skip},
    reference::Sample,
    table::Memory,
};
use cudarc::driver::sys;
use std::{
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
    ptr::null_mut,
    sync::LazyLock,
};
use tempfile::TempDir;
use tierce::{DeviceSlice, HeterParallelContext, Result, Stream};

fn on_real_gpu() -> bool {
    !given("TEST_ON_GPU").is_empty()
}

/// Says so if the test cannot run.
fn needs_stand_in() -> bool {
    if on_real_gpu() {
        skip("only the stand-ins can show this");
    }
    on_real_gpu()
}

/// Compiled once for each version of its sources.
static STAND_IN: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (folder, kernels) = (root.join("tests/job/gpu/stand_in"), root.join("kernels"));
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let (flags, mut hash) = (given("STAND_IN_FLAGS"), DefaultHasher::new());
    flags.hash(&mut hash);
    files
        .iter()
        .chain([&kernels.join("kernels.cu")])
        .for_each(|file| std::fs::read(file).unwrap().hash(&mut hash));
    let library =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-in-{:x}.so", hash.finish()));
    if !library.exists() {
        let partial = library.with_extension(std::process::id().to_string());
        let mut compile = Command::new("c++");
        compile.args("-std=c++17 -O2 -fwrapv -fno-strict-aliasing -ffp-contract=off -shared -fPIC -z nodelete".split(' '));
        compile
            .args(flags.split_whitespace())
            .arg("-I")
            .arg(&folder)
            .arg("-I")
            .arg(&kernels)
            .arg("-o")
            .arg(&partial);
        compile.args(files.iter().filter(|file| file.extension().unwrap() == "cpp"));
        assert!(compile.status().expect("the GPU tests need a C++ compiler").success());
        std::fs::rename(partial, &library).unwrap();
    }
    library
});

/// The libraries that a job's ranks find.
pub struct Machine(TempDir);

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
                std::os::unix::fs::symlink(&*STAND_IN, folder.path().join(name)).unwrap();
            }
        }
        Self(folder)
    }

    pub fn variables(&self) -> [(&str, String); 2] {
        let folder = self.0.path().display().to_string();
        let path = [folder.clone(), given("LD_LIBRARY_PATH")].join(":");
        [("LD_LIBRARY_PATH", path.trim_end_matches(':').into()), ("STAND_IN_FOLDER", folder)]
    }

    pub fn runs(&self, job: &Job) -> Job {
        self.variables().into_iter().fold(job.clone(), |job, (name, value)| job.with(name, value))
    }
}

/// Calls one of the stand-in's own functions. On a real GPU there are none.
fn stand_in<A, R>(name: &str, argument: A) -> Option<R> {
    // SAFETY: both of them take at most one integer, and callers name their result's type.
    unsafe {
        sys::culib().get::<extern "C" fn(A) -> R>(name).ok().map(|function| function(argument))
    }
}

/// Device memory whose contents are still on their way, as after a kernel of the trainer's.
pub struct Computed(pub Stream);

impl Computed {
    pub fn on(ctx: &HeterParallelContext) -> Result<Self> {
        Stream::new(&ctx.device()?).map(Self)
    }

    /// Queues a copy, and does not wait for it.
    fn copy<T: Sample>(&self, to: u64, from: u64, len: usize) {
        let (mut device, mut context) = (0, null_mut());
        // SAFETY: callers give live memory of that length. A stream's device has its context.
        unsafe {
            sys::cuDeviceGet(&mut device, self.0.device().ordinal() as i32).result().unwrap();
            sys::cuDevicePrimaryCtxRetain(&mut context, device).result().unwrap();
            sys::cuCtxPushCurrent_v2(context).result().unwrap();
            sys::cuMemcpyDtoDAsync_v2(to, from, len * size_of::<T>(), self.0.as_raw().cast())
                .result()
                .unwrap();
            sys::cuCtxPopCurrent_v2(&mut context).result().unwrap();
            sys::cuDevicePrimaryCtxRelease_v2(device).result().unwrap();
        }
    }
}

impl Memory for Computed {
    type Of<T: Sample> = DeviceSlice<T>;

    fn hold<T: Sample>(&self, values: Vec<T>) -> Result<DeviceSlice<T>> {
        let source = DeviceSlice::from_host(&self.0, &values)?;
        let target = DeviceSlice::<T>::zeros(&self.0, values.len())?;
        self.copy::<T>(target.address(), source.address(), values.len());
        // SAFETY: the owner holds the target, and nothing else uses that.
        Ok(unsafe {
            DeviceSlice::from_raw_parts(&self.0, target.address(), values.len(), (source, target))
        })
    }

    fn read<T: Sample>(&self, buffer: &DeviceSlice<T>) -> Result<Vec<T>> {
        buffer.to_vec()
    }
}
