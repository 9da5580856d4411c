//! `tierce._native`: a context for Python. It reads tensors through Python, and links to no PyTorch.

mod call;
mod context;
mod errors;
mod group;
mod interrupt;
mod join;
mod memory;
mod queue;
mod request;
mod step;
mod tensor;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        call::Call, context::Context, join::chosen_address, memory::PrivateStream, queue::Queue,
        request::Request,
    };
}
