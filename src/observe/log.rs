//! Logging from the control thread, which must never wait for a full pipe or a slow subscriber.

/// Logs under `tierce::control` from a thread of the current tokio runtime's blocking pool.
macro_rules! log_aside {
    ($level:ident, $($message:tt)*) => {
        if tracing::enabled!(target: "tierce::control", tracing::Level::$level) {
            let message = format!($($message)*);
            let dispatch = tracing::dispatcher::get_default(tracing::Dispatch::clone);
            tokio::task::spawn_blocking(move || {
                tracing::dispatcher::with_default(&dispatch, || {
                    tracing::event!(target: "tierce::control", tracing::Level::$level, "{message}");
                });
            });
        }
    };
}

pub(crate) use log_aside;
