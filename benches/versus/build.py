"""Builds native.rs against the working tree or an earlier commit, and timed.c against the working tree."""

import subprocess
import sys
from pathlib import Path

from paths import HERE, PEERS, ROOT

MANIFEST = """\
[package]
name = "{name}"
edition = "2024"

[workspace]

[[bin]]
name = "{name}"
path = "{program}"

[dependencies]
tierce = {{ path = "{library}" }}
"""


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        sys.exit(f"`git {' '.join(arguments)}` failed.")
    return done.stdout


def checkout(commit: str) -> Path:
    """Gives a folder that holds the commit's files."""
    full_hash = git("rev-parse", "--verify", commit).decode().strip()
    folder = PEERS / "commits" / full_hash
    if not (folder / "Cargo.toml").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", folder], input=git("archive", full_hash), check=True)
    return folder


def build_native(name: str, library: Path) -> Path:
    """Builds native.rs in a crate of its own, so that the library's folder need not contain it."""
    crate = PEERS / "probes" / name
    target = PEERS / "probes/target"
    crate.mkdir(parents=True, exist_ok=True)
    manifest = MANIFEST.format(name=name, program=HERE / "native.rs", library=library)
    (crate / "Cargo.toml").write_text(manifest)
    built = subprocess.run(
        ["cargo", "build", "-q", "--release", "--target-dir", target], cwd=crate, check=False
    )
    if built.returncode != 0:
        sys.exit(f"native.rs did not build against {library}.")
    return target / "release" / name


def build_in_c() -> Path:
    prefix = PEERS / "tierce-c"
    subprocess.run([ROOT / "c/install", prefix], check=True)
    sources = [HERE / "timed.c", HERE / "calls_tierce.c"]
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-ltierce"]
    subprocess.run(["gcc", "-O2", "-o", prefix / "timed", *sources, *flags], check=True)
    return prefix / "timed"
