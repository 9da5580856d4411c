//! Builds the `tierce` command for the wheel, since Cargo cannot depend on another package's binary.
//!
//! Whoever has built the command already can give its absolute path in `TIERCE_BUILT_COMMAND`,
//! which spares a second build of the library and all its dependencies.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=TIERCE_BUILT_COMMAND");
    if env::var_os("CARGO_FEATURE_COMMAND").is_none() {
        return Ok(());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let command = match env::var_os("TIERCE_BUILT_COMMAND") {
        Some(path) => {
            println!("cargo::rerun-if-changed={}", path.display());
            PathBuf::from(path)
        }
        // The outer build holds the lock on its own folder.
        None => build_command(&out.join("target"))?,
    };
    fs::copy(&command, out.join("tierce"))
        .map_err(|error| format!("cannot copy {}: {error}", command.display()))?;
    Ok(())
}

/// Builds the command in `folder`, and returns its path.
fn build_command(folder: &Path) -> Result<PathBuf, Box<dyn Error>> {
    for source in ["../src", "../kernels", "../build.rs", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let target = env::var("TARGET")?;
    let profile = env::var("PROFILE")?;
    let built = Command::new(env::var("CARGO")?)
        .args(["build", "--manifest-path", "../Cargo.toml", "--bin", "tierce"])
        .args(["--target", &target, "--config", "profile.release.strip=true", "--target-dir"])
        .arg(folder)
        .args((profile == "release").then_some("--release"))
        .status()?;
    if !built.success() {
        return Err(format!("the tierce command did not build: {built}").into());
    }
    Ok(folder.join(target).join(profile).join("tierce"))
}
