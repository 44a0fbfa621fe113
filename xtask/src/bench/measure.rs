//! Taking and summarising measurements.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{array, fmt, thread};

use anyhow::{Result, ensure};
use mcptrace_tests::heap;

/// Repeated measurements of one thing.
pub struct Samples {
    pub unit: &'static str,
    sorted: Vec<f64>,
}

impl Samples {
    pub fn new(unit: &'static str, values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<_> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        Self { unit, sorted }
    }

    pub fn median(&self) -> f64 {
        let count = self.sorted.len();
        self.sorted[(count - 1) / 2].midpoint(self.sorted[count / 2])
    }
}

/// The median, then the least and the greatest.
impl fmt::Display for Samples {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let median = self.median();
        let digits = (2.0 - median.abs().log10().floor()).clamp(0.0, 4.0) as usize;
        write!(out, "{median:.digits$} {}", self.unit)?;
        if let [least, .., greatest] = self.sorted[..] {
            write!(out, " ({least:.digits$}–{greatest:.digits$})")?;
        }
        Ok(())
    }
}

/// Takes `rounds` measurements from each side in turn, after one round that warms the caches.
pub fn interleave<const N: usize>(
    rounds: usize,
    unit: &'static str,
    mut sides: [&mut dyn FnMut() -> Result<f64>; N],
) -> Result<[Samples; N]> {
    let mut values: [Vec<f64>; N] = array::from_fn(|_| Vec::new());
    for _ in 0..=rounds {
        for (side, values) in sides.iter_mut().zip(&mut values) {
            values.push(side()?);
        }
    }
    Ok(values.map(|values| Samples::new(unit, values.into_iter().skip(1))))
}

/// The seconds that a command takes. Status 1, a finding or `rg` with no match, is no failure.
pub fn time(command: &mut Command) -> Result<f64> {
    let started = Instant::now();
    let output = command.stdin(Stdio::null()).stdout(Stdio::null()).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(matches!(output.status.code(), Some(0 | 1)), "{command:?} failed: {errors}");
    Ok(started.elapsed().as_secs_f64())
}

/// The most anonymous memory that a command holds, sampled each millisecond. The kernel's own
/// peak would count a mapped image, which costs no memory.
pub fn peak_heap(command: &mut Command) -> Result<Samples> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
    let mut peak = 0.0_f64;
    while child.try_wait()?.is_none() {
        peak = peak.max(heap(child.id()).unwrap_or_default());
        thread::sleep(Duration::from_millis(1));
    }
    ensure!(matches!(child.wait()?.code(), Some(0 | 1)), "{command:?} failed");
    Ok(Samples::new("MiB", [peak]))
}
