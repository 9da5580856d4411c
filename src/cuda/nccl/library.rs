//! Finds NCCL, and checks its version.

use super::bindings::{Library, ncclResult_t, ncclUniqueId};
use crate::{
    cuda::{Device, driver::failure},
    error::Result,
};
use std::{
    ffi::{CStr, c_char},
    ptr::null_mut,
    sync::LazyLock,
};

/// The loader gives the copy that the process already has under this name, such as PyTorch's.
const NAME: &str = "libnccl.so.2";
/// Earlier ones cannot be relied on to abort a communicator that is still being made.
const OLDEST: i32 = 21_800;

pub(crate) type UniqueId = [u8; size_of::<ncclUniqueId>()];

pub(crate) struct Nccl(pub(super) Library);

/// Calls NCCL. A missing symbol and a failure are both errors that name the function. `Ok(false)`
/// means that the call is still in progress.
macro_rules! nccl {
    ($nccl:expr, $function:ident($($argument:expr),*)) => {
        match &$nccl.0.$function {
            Ok(function) => $nccl.check(stringify!($function), function($($argument),*)),
            Err(cause) => Err($crate::cuda::driver::failure(format!("NCCL is incomplete: {cause}"))),
        }
    };
}
pub(super) use nccl;

impl Nccl {
    /// `None` if there is none. Once loaded it stays, since it leaves threads behind.
    pub fn find() -> Option<&'static Self> {
        // SAFETY: a library of that name is NCCL, whose functions have the header's types.
        static NCCL: LazyLock<Option<Nccl>> =
            LazyLock::new(|| unsafe { Library::new(NAME) }.ok().map(Nccl));
        NCCL.as_ref()
    }

    /// Fails if it is too old.
    pub fn version(&self) -> Result<i32> {
        let mut version = 0;
        // SAFETY: the call fills one integer.
        unsafe { nccl!(self, ncclGetVersion(&mut version)) }?;
        if version < OLDEST {
            // Up to 2.8, the code had one digit for the minor version.
            let minor = version % if version < 10_000 { 1000 } else { 10_000 } / 100;
            return Err(failure(format!(
                "NCCL is version 2.{minor}: put 2.18 or later first in LD_LIBRARY_PATH"
            )));
        }
        Ok(version)
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: the call fills one identifier.
        unsafe { nccl!(self, ncclGetUniqueId(&mut id)) }?;
        Ok(bytemuck::cast(id.internal))
    }

    pub(super) fn check(&self, function: &str, result: ncclResult_t) -> Result<bool> {
        if result == ncclResult_t::ncclSuccess || result == ncclResult_t::ncclInProgress {
            return Ok(result == ncclResult_t::ncclSuccess);
        }
        // SAFETY: both give a static C string, and the second ignores its communicator.
        let [kind, detail] = unsafe {
            let kind = self.0.ncclGetErrorString.as_ref().ok().map(|get| get(result));
            let detail = self.0.ncclGetLastError.as_ref().ok().map(|get| get(null_mut()));
            let text = |text: *const c_char| CStr::from_ptr(text).to_string_lossy().into_owned();
            [kind, detail].map(|found| found.filter(|p| !p.is_null()).map(text).unwrap_or_default())
        };
        let detail = if detail.is_empty() { "run with NCCL_DEBUG=INFO for more" } else { &detail };
        Err(failure(format!("{function} failed with {kind}: {detail}")))
    }
}

impl Device {
    /// The version of the NCCL that this process would use, such as `2.28.9`, if it finds one.
    ///
    /// # Errors
    /// If that is too old.
    pub fn nccl_version() -> Result<Option<String>> {
        let code = Nccl::find().map(Nccl::version).transpose()?;
        Ok(code.map(|code| format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::nccl::bindings::NCCL_VERSION_CODE;

    #[test]
    #[ignore = "needs the real NCCL on LD_LIBRARY_PATH, which .ci/run provides"]
    fn the_real_library_loads_through_the_bindings() {
        let nccl = Nccl::find().unwrap();
        assert_eq!(nccl.version().unwrap(), NCCL_VERSION_CODE as i32);
        // SAFETY: neither call takes a pointer.
        let unopened = unsafe {
            nccl!(nccl, ncclGroupStart()).and(nccl!(nccl, ncclGroupEnd())).unwrap();
            nccl!(nccl, ncclGroupEnd()).unwrap_err().to_string()
        };
        assert!(unopened.starts_with("ncclGroupEnd failed with invalid usage"), "{unopened}");
        let Library { ncclCommInitRankConfig, ncclCommAbort, ncclSend, .. } = &nccl.0;
        assert!(ncclCommInitRankConfig.is_ok() && ncclCommAbort.is_ok() && ncclSend.is_ok());
    }
}
