//! Where the library's log goes. It never takes the program's global subscriber for itself.

use tracing::{Dispatch, level_filters::LevelFilter, subscriber::NoSubscriber};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt};

pub(crate) const EXPECTED: &str =
    "off, error, warn, info, debug or trace, or a list such as warn,tierce::control=debug";

/// `None` if the filter is bad.
pub(crate) fn dispatch(filter: Option<&str>) -> Option<Dispatch> {
    let programs = tracing::dispatcher::get_default(Dispatch::clone);
    let targets = match filter {
        None if !programs.is::<NoSubscriber>() => return Some(programs),
        None => Targets::new().with_default(LevelFilter::WARN),
        Some(filter) => filter.parse().ok()?,
    };
    // Any word would pass as a target, and a misspelt level would then silence the log.
    if !targets.iter().all(|(target, _)| target.starts_with("tierce")) {
        return None;
    }
    // Colours would come on whenever another crate of the program enabled that feature.
    let printer = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .with_max_level(LevelFilter::TRACE);
    Some(Dispatch::new(printer.finish().with(targets)))
}
