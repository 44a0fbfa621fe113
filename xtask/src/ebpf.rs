//! Builds and lints the probes. Their object is checked in, so only someone who changes them needs this toolchain.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use mcptrace_tests::{paths, probes};

use crate::setup::{conda, install_packages, step};
use crate::shell::{self, cargo, which};

const LLVM: &str = "/usr/lib/llvm-22";
const LINKER: [&str; 6] =
    ["bpf-linker", "--version", "0.13.0", "--no-default-features", "--features", "llvm-22"];

/// Rebuilds the object, and records the hash of its sources.
pub fn build() -> Result<()> {
    install_packages(&["llvm-22-dev", "libpolly-22-dev"])?;
    if which("bpf-linker").is_none() {
        let path = format!("{LLVM}/bin:{}", env::var("PATH")?);
        shell::run(cargo().arg("install").args(LINKER).env("LLVM_PREFIX", LLVM).env("PATH", path))?;
    }
    shell::run(probe_cargo()?.args(["fetch", "--locked"]))?;
    shell::run(probe_cargo()?.args(["build", "--release", "--locked", "--config", &remapping()?]))?;
    let built = target().join("bpfel-unknown-none/release/probes");
    let mut strip = Command::new(Path::new(LLVM).join("bin/llvm-objcopy"));
    shell::run(strip.arg("--strip-debug").arg(built).arg(probes::object()))?;
    Ok(fs::write(probes::stamp(), probes::source_hash() + "\n")?)
}

/// Cargo trims a dependency's path only as far as its registry's folder, whose name differs between machines.
fn remapping() -> Result<String> {
    let registries =
        fs::read_dir(Path::new(&env::var("CARGO_HOME")?).join("registry/src"))?.flatten();
    let flag =
        |registry: fs::DirEntry| format!("--remap-path-prefix={}=", registry.path().display());
    let flags: Vec<_> = registries.map(flag).collect();
    Ok(format!("target.bpfel-unknown-none.rustflags={flags:?}"))
}

pub fn lint() -> Result<()> {
    shell::run(probe_cargo()?.args(["fmt", "--check"]))?;
    shell::run(probe_cargo()?.args(["clippy", "--release", "--locked", "--", "-Dwarnings"]))
}

fn target() -> PathBuf {
    paths::root().join("target/ebpf")
}

/// Cargo in the probes' folder. Building `core` for the BPF target is an unstable feature.
fn probe_cargo() -> Result<Command> {
    let mut cargo = cargo();
    cargo.current_dir(paths::root().join("mcptrace-ebpf"));
    cargo.env("RUSTC_BOOTSTRAP", "1").env("CARGO_TARGET_DIR", target()).env("RUSTC_WRAPPER", "");
    if let Some(library) = library_source()? {
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
    }
    Ok(cargo)
}

/// Gets the standard library's source. `None` where it is in the toolchain, which is where cargo looks.
fn library_source() -> Result<Option<PathBuf>> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let rustc = |option: &str| shell::read(Command::new("rustc").arg(option));
    if Path::new(rustc("--print=sysroot")?.trim()).join(LIBRARY).is_dir() {
        return Ok(None);
    }
    if which("micromamba").is_none() {
        return shell::run(Command::new("rustup").args(["component", "add", "rust-src"]))
            .map(|()| None);
    }
    let version = rustc("--version")?;
    let package =
        format!("rust-src={}", version.split(' ').nth(1).context("rustc gave no version")?);
    step("rust-src", &package, |folder| conda(folder, &["--no-deps", &package]))?;
    Ok(Some(paths::installed("rust-src/env").join(LIBRARY)))
}
