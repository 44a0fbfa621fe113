//! Benchmarks. Each row measures a subject beside its baseline, interleaved in one run, because
//! on a shared machine only their ratio means much.

mod agents;
mod analysis;
mod compare;
mod diagnose;
mod dump;
mod floor;
mod live;
mod measure;
mod recovery;
mod sdk;
mod serve;
mod soak;
mod view;
mod watch;
mod windows;

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use mcptrace_tests::paths;

pub use measure::{Samples, interleave, peak_heap, time};

use crate::{setup, shell};

type Area = fn(&mut Bench) -> Result<()>;

const AREAS: [(&str, Area); 13] = [
    ("live", live::run),
    ("sdk", sdk::run),
    ("agents", agents::run),
    ("dump", dump::run),
    ("recovery", recovery::run),
    ("windows", windows::run),
    ("analysis", analysis::run),
    ("compare", compare::run),
    ("view", view::run),
    ("serve", serve::run),
    ("diagnose", diagnose::run),
    ("watch", watch::run),
    ("soak", soak::run),
];

pub fn run(filter: Option<String>) -> Result<()> {
    if env::var_os("MCPTRACE_BIN").is_none() {
        setup::run()?;
        // Starting again gives the benchmarks root, and the support library the binary that is shipped. Its symbols
        // are for profiles.
        let binary = shell::build_binary(&["--profile=lto"])?;
        let set = |name: &str, value: PathBuf| format!("{name}={}", value.display());
        let mut again = shell::as_root("env");
        again.args([set("MCPTRACE_BIN", binary), set("MCPTRACE_CACHE", paths::cache())]);
        return shell::run(again.arg(env::current_exe()?).arg("bench").args(filter));
    }
    println!("| row | mcptrace | baseline | ratio | target | |");
    println!("| --- | --- | --- | --- | --- | --- |");
    let mut bench = Bench { filter: filter.unwrap_or_default(), area: "", rows: 0 };
    for (area, run) in AREAS {
        bench.area = area;
        run(&mut bench).with_context(|| format!("cannot measure {area}"))?;
    }
    ensure!(bench.rows > 0, "no row's name contains {:?}", bench.filter);
    Ok(())
}

/// What a row must reach: a ratio to its baseline, or a value where it has none.
#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// The row is there for information.
    None,
}

/// Chooses rows and prints them.
pub struct Bench {
    filter: String,
    area: &'static str,
    rows: usize,
}

impl Bench {
    /// Whether the user asked for this row. Check before preparing it.
    pub fn wants(&self, row: &str) -> bool {
        format!("{}/{row}", self.area).contains(&self.filter)
    }

    /// Prints a row whose target is the ratio of the medians, subject to named baseline.
    pub fn ratio(
        &mut self,
        row: &str,
        subject: &Samples,
        baseline: (&str, &Samples),
        target: Target,
    ) {
        let (name, baseline) = baseline;
        let ratio = subject.median() / baseline.median();
        let cells = format!("{subject} | {name}: {baseline} | {ratio:.2}");
        self.print(row, &cells, ratio, "times", target);
    }

    /// As [`Self::ratio`], where each measurement of the subject has its own of the baseline.
    pub fn paired(
        &mut self,
        row: &str,
        subject: &Samples,
        (name, baseline): (&str, &Samples),
        ratios: &Samples,
        target: Target,
    ) {
        let cells = format!("{subject} | {name}: {baseline} | {ratios}");
        self.print(row, &cells, ratios.median(), "times", target);
    }

    /// Prints a row whose target is in the samples' own unit.
    pub fn value(&mut self, row: &str, subject: &Samples, target: Target) {
        self.print(row, &format!("{subject} | |"), subject.median(), subject.unit, target);
    }

    fn print(&mut self, row: &str, cells: &str, value: f64, unit: &str, target: Target) {
        let verdict = |met| if met { "met" } else { "**missed**" };
        let (target, verdict) = match target {
            Target::AtMost(limit) => (format!("at most {limit} {unit}"), verdict(value <= limit)),
            Target::AtLeast(limit) => (format!("at least {limit} {unit}"), verdict(value >= limit)),
            Target::None => (String::new(), ""),
        };
        println!("| {}/{row} | {cells} | {target} | {verdict} |", self.area);
        self.rows += 1;
    }
}
