//! Embeds the committed PTX, so that a build needs no CUDA toolkit, and refuses it if it is stale.

use sha2::{Digest, Sha256};
use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=kernels");
    // A checkout may have changed the line ends.
    let read = |path| fs::read_to_string(path).map(|text| text.replace("\r\n", "\n"));
    let source = read("kernels/kernels.cu")?;
    let ptx = read("kernels/kernels.ptx")?;
    let hash = format!("{:x}", Sha256::digest(source));
    if !ptx.lines().next().is_some_and(|first| first.ends_with(&hash)) {
        return Err("kernels.ptx was not made from this kernels.cu: run scripts/generate".into());
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("kernels.ptx"), ptx + "\0")?)
}
