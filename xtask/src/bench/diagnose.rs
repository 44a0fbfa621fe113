//! What `diagnose` adds to a workload that only opens and reads files, beside `strace -f -p`.

use std::fs;

use anyhow::{Result, ensure};
use mcptrace_tests::{Process, Sdk, Tracer, cmd, of_type, paths};
use tempfile::TempDir;

use super::{Bench, Target, interleave};

const ROW: &str = "overhead on open, read and close";

pub fn run(bench: &mut Bench) -> Result<()> {
    if bench.wants(ROW) {
        let [ours, strace] = interleave(
            5,
            "µs",
            [&mut || Ok(diagnosed()? - untraced()?), &mut || Ok(straced()? - untraced()?)],
        )?;
        bench.ratio(ROW, &ours, ("strace -f -p", &strace), Target::AtMost(0.2));
    }
    Ok(())
}

/// The microseconds that a round takes once `attach` has been given the pid, and what `attach` gave.
fn measure<T>(attach: impl FnOnce(&str) -> T) -> Result<(f64, T)> {
    let (folder, script) = (TempDir::new()?, paths::workload("diagnose/planted.py"));
    let mut workload =
        Process::spawn(&mut cmd!(Sdk::Python1.program(), script, "reads", folder.path()));
    let tracer = attach(&workload.wait_line("ready "));
    workload.send("\n");
    Ok((workload.wait_line("done ").parse()?, tracer))
}

fn untraced() -> Result<f64> {
    Ok(measure(|_| ())?.0)
}

fn diagnosed() -> Result<f64> {
    let (time, tracer) =
        measure(|pid| Tracer::start("diagnose", |command| command.args(["--pid", pid])))?;
    ensure!(of_type(&tracer.wait().records, "gap").is_empty(), "calls were missed");
    Ok(time)
}

fn straced() -> Result<f64> {
    let folder = TempDir::new()?;
    let log = folder.path().join("log");
    let (time, strace) = measure(|pid| {
        let mut strace = Process::spawn(&mut cmd!("strace", "-f", "-o", log, "-p", pid));
        strace.wait_for("strace to attach", |_| fs::read(&log).ok().filter(|log| !log.is_empty()));
        strace
    })?;
    strace.wait().ok();
    Ok(time)
}
