//! `tierce._native`: a context for Python. It sees tensors as addresses, and links to no PyTorch.

mod call;
mod context;
mod interrupt;
mod join;
mod ledger;
mod memory;
mod request;

pyo3::import_exception!(torch.distributed, DistBackendError);

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::{call::Call, context::Context, memory::PrivateStream, request::Request};
}
