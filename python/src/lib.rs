//! `tierce._native`: a context for Python. It reads tensors through Python, and links to no PyTorch.

mod arrays;
mod call;
mod context;
mod elastic;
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
        arrays::{Op, Shortcuts, describe, join_from_env, probe},
        call::Call,
        context::Context,
        elastic::{
            applies_step, count_newcomers, describe_members, group_of_all, grow, has_failed,
            has_lost_member, join_elastic, shrink, watch_members,
        },
        join::chosen_address,
        memory::PrivateStream,
        queue::Queue,
        request::Request,
    };
}
