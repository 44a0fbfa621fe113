//! Runs the fuzzers of `fuzz/`, on the stable toolchain.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use mcptrace_tests::paths;

use crate::shell::{self, cargo, which};

/// The parsers have no `unsafe`, so overflow checks find more than a sanitizer would.
const BUILD: [&str; 3] = ["--dev", "--sanitizer=none", "--codegen-units=16"];
/// To pass one of these on a small input is a fault, as a panic is.
const CAPS: [&str; 4] =
    ["-max_len=16384", "-timeout=20", "-rss_limit_mb=1024", "-malloc_limit_mb=256"];

/// Runs one target, or each in turn. A target stops at its first fault, and the others still run.
pub fn run(target: Option<String>, seconds: u32) -> Result<()> {
    if which("cargo-fuzz").is_none() {
        shell::run(cargo().args(["install", "--locked", "cargo-fuzz", "--version", "0.13.2"]))?;
    }
    let known = shell::read(&mut fuzz("list"))?;
    let mut targets: Vec<_> = known.lines().collect();
    let names = targets.join(", ");
    targets.retain(|name| target.as_ref().is_none_or(|wanted| wanted == name));
    ensure!(!targets.is_empty(), "there is no such fuzz target; name one of {names}");
    // The fuzzers get the versions that the product has.
    fs::copy(paths::root().join("Cargo.lock"), paths::root().join("fuzz/Cargo.lock"))?;
    let fails = |name: &&str| {
        let own = [format!("-dict=fuzz/corpus/{name}.dict"), format!("-max_total_time={seconds}")];
        shell::run(fuzz("run").args(BUILD).args([name, "--"]).args(CAPS).args(own)).is_err()
    };
    let failed: Vec<_> = targets.into_iter().filter(fails).collect();
    ensure!(failed.is_empty(), "these fuzz targets failed: {}", failed.join(", "));
    Ok(())
}

/// The checks are in the library, where the workspace's lints reach them.
pub fn lint() -> Result<()> {
    shell::run(cargo().args(["fmt", "--check", "--manifest-path=fuzz/Cargo.toml"]))
}

fn fuzz(action: &str) -> Command {
    let mut cargo = cargo();
    cargo.args(["fuzz", action]);
    cargo
}
