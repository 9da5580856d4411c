//! Launches the kernels of `kernels/kernels.cu`.

use super::{
    Device, Span, Stream,
    driver::{
        bindings::{CUfunction, CUmodule},
        cuda,
    },
};
use crate::{element::DType, error::Result};
use std::{
    ffi::{CString, c_void},
    ptr::null_mut,
};

const PTX: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.ptx"));
const THREADS: u32 = 256;
/// As in the kernels.
const TILE: usize = 4096;
const MAX_TENSORS: usize = 240;
/// Many times what any GPU runs at once. The kernels stride over the rest.
const MAX_BLOCKS: usize = 1 << 16;

/// As in the kernels.
#[repr(C)]
struct Tensors {
    count: u64,
    addresses: [u64; MAX_TENSORS],
    starts: [u64; MAX_TENSORS + 1],
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kernel {
    Scale,
    Concat,
    Split,
}

pub(crate) struct Kernels {
    device: Device,
    module: CUmodule,
    /// By kernel, and the types that it reads and writes.
    functions: Vec<((Kernel, DType, DType), CUfunction)>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernels {}

fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

impl Kernels {
    /// Looks up every kernel now. A driver that loads lazily does so here, and might otherwise
    /// wait for a running NCCL kernel.
    pub fn load(device: &Device) -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: `build.rs` ends the PTX with a zero.
        unsafe { cuda!(device, cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let mut kernels = Self { device: device.clone(), module, functions: Vec::new() };
        for own in DType::ALL.into_iter().filter(|dtype| dtype.is_float()) {
            let wide = own.widened();
            for (kernel, name, from, to) in [
                (Kernel::Scale, "scale", own, wide),
                (Kernel::Scale, "scale", wide, own),
                (Kernel::Concat, "concat", own, wide),
                (Kernel::Split, "split", wide, own),
            ] {
                let name = CString::new(format!("{name}_{from}_{to}")).unwrap_or_default();
                let mut function = null_mut();
                // SAFETY: the module is loaded, and the call fills one handle.
                unsafe {
                    cuda!(device, cuModuleGetFunction(&mut function, module, name.as_ptr()))
                }?;
                kernels.functions.push(((kernel, from, to), function));
            }
        }
        Ok(kernels)
    }

    /// `target[i] = source[i] / divisor`. Of one type, they may be the same memory.
    pub fn scale(
        &self,
        stream: &Stream,
        (to, target): (DType, Span),
        (from, source): (DType, Span),
        divisor: f32,
    ) -> Result<()> {
        let count = source.bytes / from.size();
        assert_eq!(target.bytes, count * to.size());
        let arguments = &mut [
            argument(&target.address),
            argument(&source.address),
            argument(&count),
            argument(&divisor),
        ];
        // SAFETY: those are the kernel's parameters, and both spans have that many elements.
        unsafe { self.launch(stream, (Kernel::Scale, from, to), count, arguments) }
    }

    /// Moves tensors of `dtype` into the bucket or out of it, where they lie widened and end to end.
    pub fn concat_or_split<'a>(
        &self,
        kernel: Kernel,
        stream: &Stream,
        mut bucket: Span,
        (dtype, tensors): (DType, impl Iterator<Item = Span<'a>>),
        divisor: f32,
    ) -> Result<()> {
        let wide = dtype.widened();
        let key =
            if kernel == Kernel::Concat { (kernel, dtype, wide) } else { (kernel, wide, dtype) };
        let mut tensors = tensors.peekable();
        while tensors.peek().is_some() {
            let mut table = Tensors { count: 0, addresses: [0; _], starts: [0; _] };
            for (i, tensor) in tensors.by_ref().take(MAX_TENSORS).enumerate() {
                (table.count, table.addresses[i]) = (i as u64 + 1, tensor.address);
                table.starts[i + 1] = table.starts[i] + (tensor.bytes / dtype.size()) as u64;
            }
            let count = table.starts[table.count as usize] as usize;
            let rest = bucket.slice(count * wide.size()..bucket.bytes);
            let arguments = &mut [argument(&bucket.address), argument(&table), argument(&divisor)];
            // SAFETY: those are the kernel's parameters, and the bucket was just seen to have room.
            unsafe { self.launch(stream, key, count, arguments) }?;
            bucket = rest;
        }
        Ok(())
    }

    /// # Safety
    /// The arguments must be the kernel's, and describe `count` elements.
    unsafe fn launch(
        &self,
        stream: &Stream,
        key: (Kernel, DType, DType),
        count: usize,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let found = self.functions.iter().find(|entry| entry.0 == key);
        let function = found.expect("every float type has its kernels").1;
        let blocks = count.div_ceil(TILE).clamp(1, MAX_BLOCKS) as u32;
        let stream = stream.as_raw().cast();
        let arguments = arguments.as_mut_ptr();
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe {
            cuda!(
                self.device,
                cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    stream,
                    arguments,
                    null_mut()
                )
            )
        }
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and its owner has waited for its streams.
        let _ = unsafe { cuda!(self.device, cuModuleUnload(self.module)) };
    }
}
