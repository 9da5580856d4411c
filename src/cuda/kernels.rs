//! Launches the kernels of `kernels/kernels.cu`.

use super::{
    Conversion, Device, Span, Stream,
    counters::Counters,
    driver::{
        bindings::{CUfunction, CUmodule},
        cuda,
    },
};
use crate::error::Result;
use std::{
    ffi::{CString, c_void},
    ptr::null_mut,
};

const PTX: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.ptx"));
const THREADS: u32 = 256;
/// As in the kernels.
const TILE: u64 = 8192;
const MAX_ENTRIES: usize = 84;
/// Many times what any GPU runs at once. The kernels stride over the rest.
const MAX_BLOCKS: u64 = 1 << 16;
/// More would only take processors from the compute, and wait for PCIe with them.
const MAX_BLOCKS_OVER_PCIE: u64 = 16;

/// Bytes on their way, which a conversion may make more or fewer.
#[derive(Clone, Copy)]
pub(crate) struct Move<'a> {
    pub to: Span<'a>,
    pub from: Span<'a>,
}

/// As in the kernels.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Rows {
    to: u64,
    from: u64,
    len: u64,
    to_stride: u64,
    from_stride: u64,
}

/// As in the kernels.
#[repr(C)]
struct Table {
    count: u64,
    entries: [Rows; MAX_ENTRIES],
    starts: [u64; MAX_ENTRIES + 1],
}

impl Table {
    fn new() -> Self {
        Self { count: 0, entries: [Rows::default(); _], starts: [0; _] }
    }

    fn elements(&self) -> u64 {
        self.starts[self.count as usize]
    }

    /// Adds a row, to the last entry if it continues that. Returns false if there is no room.
    fn add(&mut self, to: u64, from: u64, len: u64) -> bool {
        let count = self.count as usize;
        if let Some(last) = self.entries[..count].last_mut().filter(|last| last.len == len) {
            let rows = (self.starts[count] - self.starts[count - 1]) / len;
            if rows == 1 && to > last.to && from > last.from {
                last.to_stride = to - last.to;
                last.from_stride = from - last.from;
            }
            if to == last.to + rows * last.to_stride && from == last.from + rows * last.from_stride
            {
                self.starts[count] += len;
                return true;
            }
        }
        if count == MAX_ENTRIES {
            return false;
        }
        self.entries[count] = Rows { to, from, len, ..Rows::default() };
        self.starts[count + 1] = self.starts[count] + len;
        self.count += 1;
        true
    }
}

/// Moves that follow each other on both sides become one, and empty ones none.
fn joined<'a>(moves: impl Iterator<Item = Move<'a>>) -> impl Iterator<Item = Move<'a>> {
    let mut moves = moves.filter(|one| one.from.bytes > 0).peekable();
    std::iter::from_fn(move || {
        let mut whole = moves.next()?;
        while let Some(next) = moves.peek()
            && let (Some(to), Some(from)) = (whole.to.join(next.to), whole.from.join(next.from))
        {
            whole = Move { to, from };
            moves.next();
        }
        Some(whole)
    })
}

pub(crate) struct Kernels {
    device: Device,
    module: CUmodule,
    conversions: Vec<(Conversion, CUfunction)>,
    meet: CUfunction,
    probe: CUfunction,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

impl Kernels {
    /// Looks up every kernel now. A driver that loads lazily does so here, and might otherwise
    /// wait for a kernel that waits.
    pub fn load(device: &Device) -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: `build.rs` ends the PTX with a zero.
        unsafe { cuda!(device, cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
        let device = device.clone();
        let conversions = Vec::new();
        let mut kernels = Self { device, module, conversions, meet: null_mut(), probe: null_mut() };
        kernels.meet = kernels.find("meet")?;
        kernels.probe = kernels.find("probe")?;
        for conversion in Conversion::all() {
            kernels.conversions.push((conversion, kernels.find(&conversion.kernel_name())?));
        }
        Ok(kernels)
    }

    fn find(&self, name: &str) -> Result<CUfunction> {
        let name = CString::new(name).unwrap_or_default();
        let mut function = null_mut();
        // SAFETY: the module is loaded, and the call fills one handle.
        unsafe {
            cuda!(self.device, cuModuleGetFunction(&mut function, self.module, name.as_ptr()))
        }?;
        Ok(function)
    }

    /// Queues moves in as few launches as they allow. One plain copy goes to a copy engine.
    pub fn convert<'a>(
        &self,
        stream: &Stream,
        conversion: Conversion,
        moves: impl IntoIterator<Item = Move<'a>>,
    ) -> Result<()> {
        let mut moves = joined(moves.into_iter()).peekable();
        let Some(first) = moves.next() else { return Ok(()) };
        if conversion == Conversion::COPY && moves.peek().is_none() {
            return stream.copy(first.to, first.from);
        }
        let found = self.conversions.iter().find(|known| known.0.has_kernel_of(conversion));
        let function = found.expect("every conversion has its kernel").1;
        let crosses_pcie = first.to.is_pinned || first.from.is_pinned;
        let most_blocks = if crosses_pcie { MAX_BLOCKS_OVER_PCIE } else { MAX_BLOCKS };
        let launch = |table: &Table| {
            let blocks = table.elements().div_ceil(TILE).min(most_blocks) as u32;
            let arguments = &mut [argument(table), argument(&conversion.operand)];
            // SAFETY: those are the kernel's parameters, and every row is a span of the right size.
            unsafe { self.launch(stream, function, [blocks, THREADS], arguments) }
        };
        let mut table = Table::new();
        for Move { to, from } in std::iter::once(first).chain(moves) {
            let len = conversion.elements(to.bytes, from.bytes) as u64;
            while !table.add(to.address, from.address, len) {
                launch(&std::mem::replace(&mut table, Table::new()))?;
            }
        }
        launch(&table)
    }

    /// Queues a kernel that adds `signals` to one counter, and waits for the other to be `needed`.
    ///
    /// # Safety
    /// The counters must be in pinned memory that outlives the kernel.
    pub(super) unsafe fn meet(
        &self,
        stream: &Stream,
        counters: &Counters,
        signals: u64,
        needed: u64,
    ) -> Result<()> {
        let arguments = &mut [argument(&counters), argument(&signals), argument(&needed)];
        // SAFETY: those are the kernel's parameters. A device reaches pinned memory by its address.
        unsafe { self.launch(stream, self.meet, [1, 1], arguments) }
    }

    /// # Safety
    /// As above.
    pub(super) unsafe fn probe(
        &self,
        stream: &Stream,
        counters: &Counters,
        microseconds: u64,
    ) -> Result<()> {
        let arguments = &mut [argument(&counters), argument(&microseconds)];
        // SAFETY: as above.
        unsafe { self.launch(stream, self.probe, [1, 1], arguments) }
    }

    /// # Safety
    /// The arguments must be the kernel's.
    unsafe fn launch(
        &self,
        stream: &Stream,
        function: CUfunction,
        [blocks, threads]: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let stream = stream.as_raw().cast();
        let arguments = arguments.as_mut_ptr();
        let none = null_mut();
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe {
            cuda!(
                self.device,
                cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, none)
            )
        }
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and its users have waited for their streams.
        let _ = unsafe { cuda!(self.device, cuModuleUnload(self.module)) };
    }
}
