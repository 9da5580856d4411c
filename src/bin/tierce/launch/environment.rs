//! Carries the user's active environment to the hosts behind ssh, whose ranks would otherwise start from
//! a bare login.

use super::protocol::Variables;
use std::{
    collections::HashSet,
    env,
    ffi::{OsStr, OsString},
    path::PathBuf,
};

/// The launcher's folders come first in these, and then the host's own.
const SEARCH_PATHS: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "PYTHONPATH"];
/// Variables that start so choose the software, and replace the host's.
const OF_SOFTWARE: [&str; 8] =
    ["VIRTUAL_ENV", "CONDA_", "PIXI_", "PYENV_", "PYTHON", "CUDA_HOME", "CUDA_PATH", "LD_PRELOAD"];
/// Variables that start so are its settings. A host keeps its own.
const OF_SETTINGS: [&str; 8] =
    ["NCCL_", "TORCH_", "PYTORCH_", "OMP_", "MKL_", "HF_HOME", "RUST_LOG", "RUST_BACKTRACE"];
/// Settings that end so name one machine's devices.
const OF_DEVICES: [&str; 2] = ["_IFNAME", "_HCA"];

fn starts_with_any(name: &OsStr, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

fn is_search_path(name: &OsStr) -> bool {
    SEARCH_PATHS.iter().any(|path| name == *path)
}

/// The launcher's part: which of its variables travel.
pub(super) fn active() -> Variables {
    let travels = |name: &OsStr| {
        let is_of_device =
            OF_DEVICES.iter().any(|end| name.as_encoded_bytes().ends_with(end.as_bytes()));
        is_search_path(name)
            || starts_with_any(name, &OF_SOFTWARE)
            || starts_with_any(name, &OF_SETTINGS) && !is_of_device
    };
    env::vars_os().filter(|(name, value)| travels(name) && !value.is_empty()).collect()
}

/// The agent's part: the values that its ranks get.
pub(super) fn merge(active: &Variables) -> Variables {
    let merged = |(name, theirs): &(OsString, OsString)| {
        let value = match env::var_os(name).filter(|own| !own.is_empty()) {
            Some(own) if is_search_path(name) => {
                let mut seen = HashSet::new();
                let folders = env::split_paths(theirs).chain(env::split_paths(&own));
                env::join_paths(folders.filter(|folder| seen.insert(folder.clone()))).unwrap_or(own)
            }
            Some(own) if starts_with_any(name, &OF_SETTINGS) => own,
            _ => theirs.clone(),
        };
        (name.clone(), value)
    };
    active.iter().map(merged).collect()
}

/// The file that `program` names in `folder`, once these variables are set.
pub(super) fn find_program(
    program: &OsStr,
    variables: &Variables,
    folder: &OsStr,
) -> Option<PathBuf> {
    let given = variables.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.clone());
    which::which_in(program, given.or_else(|| env::var_os("PATH")), folder).ok()
}
