//! Builds the `tierce` command for the wheel, since Cargo cannot depend on another package's binary.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    for source in ["../src", "../kernels", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    if env::var_os("CARGO_FEATURE_COMMAND").is_none() {
        return Ok(());
    }
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    // The outer build holds the lock on its own folder.
    let (folder, profile) = (out.join("target"), env::var("PROFILE")?);
    let built = Command::new(env::var("CARGO")?)
        .args(["build", "--manifest-path", "../Cargo.toml", "--bin", "tierce"])
        .args(["--target", &target, "--config", "profile.release.strip=true", "--target-dir"])
        .arg(&folder)
        .args((profile == "release").then_some("--release"))
        .status()?;
    if !built.success() {
        return Err(format!("the tierce command did not build: {built}").into());
    }
    fs::copy(folder.join(target).join(profile).join("tierce"), out.join("tierce"))?;
    Ok(())
}
