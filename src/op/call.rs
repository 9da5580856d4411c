//! The value that every front end builds.

use super::{BufferList, BufferMut, Collective, Input, Output, Task};
use crate::{
    cuda::Region,
    element::{DType, Element, Reduction},
    error::Result,
};
use std::{borrow::Cow, time::Duration};

/// One call on a context.
pub(crate) struct Op<'a, 'b> {
    pub kind: &'a Kind<'a>,
    pub buffers: Buffers<'b>,
    /// How long the call waits for live ranks, if not for as long as its context does.
    pub timeout: Option<Duration>,
}

/// What a call does, with its arguments other than buffers. Each is named for its method.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Kind<'a> {
    Barrier,
    AllReduce(Reduction),
    Average,
    Broadcast {
        root: usize,
    },
    Reduce {
        reduction: Reduction,
        root: usize,
    },
    AllGather,
    AllGatherVarying {
        counts: Cow<'a, [usize]>,
    },
    ReduceScatter(Reduction),
    AllToAll,
    AllToAllVarying {
        sent: Cow<'a, [usize]>,
        expected: Cow<'a, [usize]>,
    },
    Gather {
        root: usize,
    },
    Scatter {
        root: usize,
    },
    /// A collective whose arguments a front end has refused. It still takes its turn, so that ranks
    /// that did make the call hear of the difference.
    Refused(Collective),
    /// The barrier with which a context begins.
    Join,
    Send {
        to: usize,
        tag: u64,
    },
    Recv {
        from: Option<usize>,
        tag: u64,
    },
    SendRecv {
        to: usize,
        from: usize,
    },
}

/// The broad kind of a call. A send and a receive together count as a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Class {
    Collective,
    Send,
    Receive,
}

impl Class {
    #[allow(missing_docs)]
    pub const ALL: [Self; 3] = [Self::Collective, Self::Send, Self::Receive];
}

impl Kind<'_> {
    #[inline]
    pub(crate) fn class(&self) -> Class {
        match self {
            Self::Send { .. } | Self::SendRecv { .. } => Class::Send,
            Self::Recv { .. } => Class::Receive,
            _ => Class::Collective,
        }
    }

    /// Whether it concerns two ranks, and takes no turn among the collectives.
    #[inline]
    pub fn is_message(&self) -> bool {
        self.class() != Class::Collective
    }
}

/// A call that works in place has only an output. One that only reads has only an input.
#[derive(Default)]
pub(crate) struct Buffers<'a> {
    pub input: Option<Input<'a>>,
    pub output: Option<Output<'a>>,
    pub list: Option<&'a mut (dyn BufferList + 'a)>,
}

impl<'a> Buffers<'a> {
    #[inline]
    pub(crate) fn input(input: Input<'a>) -> Self {
        Self { input: Some(input), output: None, list: None }
    }

    #[inline]
    pub(crate) fn output(output: Output<'a>) -> Self {
        Self { input: None, output: Some(output), list: None }
    }

    #[inline]
    pub(crate) fn both(input: Input<'a>, output: Output<'a>) -> Self {
        Self { input: Some(input), output: Some(output), list: None }
    }

    /// For a call that has one buffer, and writes it on some ranks only.
    #[inline]
    pub(crate) fn in_place<T: Element>(
        data: &'a mut (impl BufferMut<T> + ?Sized),
        is_written: bool,
    ) -> Self {
        if is_written { Self::output(data.output()) } else { Self::input((*data).input()) }
    }

    pub(crate) fn list(list: &'a mut dyn BufferList) -> Self {
        Self { input: None, output: None, list: Some(list) }
    }

    /// The type of the input and the output.
    #[inline]
    pub(crate) fn dtype(&self) -> DType {
        let output = self.output.as_ref().map(|output| output.dtype);
        self.input.map(|input| input.dtype).or(output).unwrap_or(DType::U8)
    }

    /// Every buffer, as if it were only read.
    pub(crate) fn each(&self) -> impl Iterator<Item = Input<'_>> + Clone {
        let list = self.list.as_deref();
        let count = list.map_or(0, BufferList::count);
        let listed = (0..count).filter_map(move |index| Some(list?.input(index)));
        let output = self.output.as_ref().into_iter().map(Output::as_input);
        self.input.into_iter().chain(output).chain(listed)
    }

    /// The buffers that lie on a device.
    pub(crate) fn regions(&self) -> impl Iterator<Item = &Region> + Clone {
        self.each().filter_map(|buffer| buffer.device)
    }

    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        self.input.is_some_and(|input| input.device.is_some())
            || self.output.as_ref().is_some_and(|output| output.device.is_some())
            || self.list.is_some() && self.regions().next().is_some()
    }

    /// Whether any buffer's stream is capturing a CUDA graph.
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        Region::one_per_stream(self.regions())
            .try_fold(false, |found, region| Ok(found || region.stream.is_capturing()?))
    }

    /// Drops the buffers that this rank has no use for, such as a gather's output off the root.
    pub(crate) fn drop_unused(&mut self, task: &Task) {
        self.input.take_if(|input| input.bytes > task.input.total());
        self.output.take_if(|output| output.bytes > task.output.total());
    }

    /// The input and the output in host memory. One that is missing or on a device is empty.
    #[inline]
    pub(crate) fn on_host(&mut self) -> (&[u8], &mut [u8]) {
        let input = self.input.map_or(&[][..], |input| input.host);
        let output = self.output.as_mut().map_or(&mut [][..], |output| output.host.0);
        (input, output)
    }
}
