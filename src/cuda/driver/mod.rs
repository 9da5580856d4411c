//! Opens a GPU, and makes calls to its driver.

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, dead_code, nonstandard_style)]
pub(super) mod bindings;

use super::Disposable;
use crate::error::{Error, ErrorKind, Result};
use bindings::{CUcontext, CUdevice, CUresult, CUstreamCaptureMode, Library};
use std::{
    ffi::CStr,
    fmt,
    ptr::{null, null_mut},
    sync::{Arc, LazyLock},
};

/// The driver installs this name. `libcuda.so` may be a toolkit's stub, which can only fail.
const NAME: &str = "libcuda.so.1";
/// The PTX is of ISA 8.0.
const OLDEST_DRIVER: i32 = 12_000;

/// The search is made once in a process, and the driver then stays loaded.
pub(super) fn library() -> Result<&'static Library> {
    // SAFETY: a library of that name is the driver, whose functions have the header's types.
    static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new(NAME) }.ok());
    DRIVER.as_ref().ok_or_else(|| {
        failure(format!(
            "there is no CUDA driver: {NAME} cannot be loaded; install NVIDIA's driver, or start \
             the container with its GPUs"
        ))
    })
}

/// Calls the driver, and gives its code unchecked. It fails if the driver lacks the function.
macro_rules! cuda_code {
    ($function:ident($($argument:expr),*)) => {
        $crate::cuda::driver::library().and_then(|driver| match &driver.$function {
            Ok(function) => Ok(function($($argument),*)),
            Err(cause) => Err($crate::cuda::driver::failure(format!(
                "the CUDA driver is incomplete: {cause}"
            ))),
        })
    };
}
pub(super) use cuda_code;

/// Calls the driver with `$device` current, or with no device. An error names the function.
macro_rules! cuda {
    ($function:ident($($argument:expr),*)) => {
        $crate::cuda::driver::cuda_code!($function($($argument),*))
            .and_then(|code| $crate::cuda::driver::check(stringify!($function), code))
    };
    ($device:expr, $($call:tt)*) => {
        $device.while_current(|| cuda!($($call)*))
    };
}
pub(super) use cuda;

pub(super) fn failure(message: String) -> Error {
    Error::new(ErrorKind::System, Vec::new(), message)
}

pub(super) fn check(function: &str, result: CUresult) -> Result<()> {
    let advice = match result {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            ": there is no free memory; free some, or choose another GPU with Options::device"
        }
        CUresult::CUDA_ERROR_NO_DEVICE => ": no GPU is visible; check CUDA_VISIBLE_DEVICES",
        CUresult::CUDA_ERROR_STUB_LIBRARY => ": libcuda is the toolkit's stub, not the driver's",
        _ => "",
    };
    let mut name = null();
    // SAFETY: the call gives a static C string, or leaves null if it does not know the code.
    let name = unsafe {
        cuda_code!(cuGetErrorName(result, &mut name))?;
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }.to_string_lossy()
    };
    Err(failure(format!("{function} failed with {name}{advice}")))
}

/// A GPU, through its primary context, which PyTorch and the CUDA runtime use too.
#[derive(Clone)]
pub struct Device(Arc<Disposable<Context>>);

struct Context {
    ordinal: usize,
    device: CUdevice,
    handle: CUcontext,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Device {
    /// How many GPUs this process can see.
    ///
    /// # Errors
    /// If there is no driver, it is too old, or it sees no GPU.
    pub fn count() -> Result<usize> {
        let mut version = 0;
        let mut count = 0;
        // SAFETY: each call fills at most one integer.
        unsafe {
            cuda!(cuInit(0))?;
            cuda!(cuDriverGetVersion(&mut version))?;
            cuda!(cuDeviceGetCount(&mut count))?;
        }
        if version < OLDEST_DRIVER {
            let major = version / 1000;
            let minor = version % 1000 / 10;
            return Err(failure(format!(
                "the driver supports CUDA {major}.{minor}: upgrade it to one for 12.0 or later"
            )));
        }
        check(
            "cuDeviceGetCount",
            if count > 0 { CUresult::CUDA_SUCCESS } else { CUresult::CUDA_ERROR_NO_DEVICE },
        )?;
        Ok(count as usize)
    }

    /// Opens a GPU by its number among the visible ones.
    ///
    /// # Errors
    /// If there is no such GPU, and as for [`count`](Self::count).
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::invalid(format!(
                "there is no GPU {ordinal}: expected a number from 0 to {}; check \
                 CUDA_VISIBLE_DEVICES",
                count - 1
            )));
        }
        let mut device = 0;
        let mut handle = null_mut();
        // SAFETY: the driver is initialised, and each call fills one handle.
        unsafe {
            cuda!(cuDeviceGet(&mut device, ordinal as i32))?;
            cuda!(cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        Ok(Self(Arc::new(Disposable::new(Context { ordinal, device, handle }))))
    }

    /// Its number among the visible GPUs.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// The same for every process that uses this GPU, however each numbers it.
    pub(crate) fn bus_id(&self) -> Result<[u8; 32]> {
        let mut text = [0; 32];
        // SAFETY: the driver writes at most that many bytes.
        unsafe { cuda!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, self.0.device)) }?;
        let len = CStr::from_bytes_until_nul(&text).map_or(0, CStr::count_bytes);
        text[len..].fill(0);
        Ok(text)
    }

    /// Leaves the thread with the device and the capture mode that it had, which may be the
    /// caller's choice. In any mode but the relaxed one, a query or an allocation of ours would
    /// break a graph that some other thread is capturing.
    pub(crate) fn while_current<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained.
        unsafe { cuda!(cuCtxPushCurrent_v2(self.0.handle)) }?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps one value.
        let mut swap_mode = || unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        let outcome = swap_mode().and_then(|()| {
            let outcome = work();
            let _ = swap_mode();
            outcome
        });
        // SAFETY: this pops what was pushed above. As with the swap back, it can fail only if the
        // driver is unloading.
        let _ = unsafe { cuda!(cuCtxPopCurrent_v2(&mut null_mut())) };
        outcome
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and whatever was made in it has held it until now.
        let _ = unsafe { cuda!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.ordinal())
    }
}
