//! Finds the GPU of memory that a program in another language has allocated.

use super::{
    Device,
    driver::{
        bindings::{CUmemorytype, CUpointer_attribute, CUresult},
        cuda_code, library,
    },
};
use crate::{error::Result, sync::lock};
use std::{collections::BTreeMap, ffi::c_void, sync::Mutex};

/// Whether the machine has a CUDA driver. Asking does not initialise it.
pub fn has_driver() -> bool {
    library().is_ok()
}

/// The number of the GPU that holds `address`. Nothing is on a GPU until the program has initialised CUDA.
pub fn gpu_of(address: usize) -> Option<usize> {
    let mut place = CUmemorytype(0);
    let mut ordinal = 0i32;
    let mut questions = [
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    ];
    let mut answers: [*mut c_void; 2] = [(&raw mut place).cast(), (&raw mut ordinal).cast()];
    // SAFETY: each answer has room for its attribute. The address is only looked up.
    let code = unsafe {
        cuda_code!(cuPointerGetAttributes(
            2,
            questions.as_mut_ptr(),
            answers.as_mut_ptr(),
            address as u64
        ))
    };
    let is_on_gpu =
        code.ok()? == CUresult::CUDA_SUCCESS && place == CUmemorytype::CU_MEMORYTYPE_DEVICE;
    usize::try_from(ordinal).ok().filter(|_| is_on_gpu)
}

/// As [`Device::open`], but only once in a process, since that takes several calls to the driver.
pub fn shared_device(ordinal: usize) -> Result<Device> {
    static OPEN: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
    let mut open = lock(&OPEN);
    if let Some(device) = open.get(&ordinal) {
        return Ok(device.clone());
    }
    let device = Device::open(ordinal)?;
    open.insert(ordinal, device.clone());
    Ok(device)
}
