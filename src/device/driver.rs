//! Opens a GPU, and makes calls to its driver.

use crate::error::{Error, ErrorKind, Result};
use cudarc::driver::{
    DriverError,
    sys::{self, CUresult},
};
use std::{ffi::CStr, fmt, ptr::null_mut, sync::Arc};

/// The PTX is of ISA 8.0.
const OLDEST_DRIVER: i32 = 12_000;

/// Calls the driver with `$device` current, or with no device. An error names the function.
macro_rules! cuda {
    ($function:ident($($argument:expr),*)) => {
        $crate::device::driver::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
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
    let error = DriverError(result);
    let name = error.error_name().unwrap_or(c"an unknown error").to_string_lossy();
    Err(failure(format!("{function} failed with {name}{advice}")))
}

/// A GPU, through its primary context, which PyTorch and the CUDA runtime use too.
#[derive(Clone)]
pub struct Device(Arc<Context>);

struct Context {
    ordinal: usize,
    device: sys::CUdevice,
    handle: sys::CUcontext,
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
        let (mut version, mut count) = (0, 0);
        // SAFETY: the library is known to load before any call, and each call fills one integer.
        unsafe {
            if !sys::is_culib_present() {
                return Err(failure(
                    "there is no CUDA driver: libcuda.so.1 cannot be loaded; install NVIDIA's \
                     driver, or start the container with its GPUs"
                        .into(),
                ));
            }
            cuda!(cuInit(0))?;
            cuda!(cuDriverGetVersion(&mut version))?;
            cuda!(cuDeviceGetCount(&mut count))?;
        }
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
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
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: the driver is initialised, and each call fills one handle.
        unsafe {
            cuda!(cuDeviceGet(&mut device, ordinal as i32))?;
            cuda!(cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        Ok(Self(Arc::new(Context { ordinal, device, handle })))
    }

    /// The version of the NCCL that this process would use, such as `2.28.9`, if it finds one.
    ///
    /// # Errors
    /// If that is too old.
    pub fn nccl_version() -> Result<Option<String>> {
        let code = super::nccl::Nccl::find().map(super::nccl::Nccl::version).transpose()?;
        Ok(code.map(|code| format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)))
    }

    /// Its number among the visible GPUs.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// The same for every process that uses this GPU, however each numbers it.
    pub(super) fn bus_id(&self) -> Result<[u8; 32]> {
        let mut text = [0; 32];
        // SAFETY: the driver writes at most that many bytes.
        unsafe { cuda!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, self.0.device)) }?;
        let len = CStr::from_bytes_until_nul(&text).map_or(0, CStr::count_bytes);
        text[len..].fill(0);
        Ok(text)
    }

    /// Leaves the thread with the device that it had, which may be the caller's choice.
    pub(super) fn while_current<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained.
        unsafe { cuda!(cuCtxPushCurrent_v2(self.0.handle)) }?;
        let outcome = work();
        // SAFETY: this pops what was pushed above. It can fail only if the driver is unloading.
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
