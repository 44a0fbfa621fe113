//! The distribution of one quantity within one group.

use foldhash::HashMap;
use serde::Serialize;

/// Counts each distinct value, so that percentiles are exact until [`Self::coarsen`] trades that for memory.
#[derive(Default)]
pub struct Tally {
    counts: HashMap<u64, u64>,
    count: u64,
    missing: u64,
    sum: u128,
    range: Option<(u64, u64)>,
}

/// Percentiles are by nearest rank. With no value, all but the counts are null.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Spread {
    pub count: u64,
    pub missing: u64,
    pub sum: Option<f64>,
    pub min: Option<f64>,
    pub max: Option<f64>,
    pub mean: Option<f64>,
    pub p50: Option<f64>,
    pub p95: Option<f64>,
    pub p99: Option<f64>,
}

/// Keeps the leading `bits` of a value.
fn round_down(value: u64, bits: u32) -> u64 {
    let dropped = (u64::BITS - value.leading_zeros()).saturating_sub(bits);
    value >> dropped << dropped
}

impl Tally {
    pub fn add(&mut self, value: Option<u64>, bits: u32) {
        let Some(value) = value else { return self.missing += 1 };
        self.count += 1;
        self.sum += u128::from(value);
        let (min, max) = self.range.unwrap_or((value, value));
        self.range = Some((min.min(value), max.max(value)));
        *self.counts.entry(round_down(value, bits)).or_default() += 1;
    }

    /// How many values it holds in memory.
    pub fn held(&self) -> usize {
        self.counts.len()
    }

    pub fn coarsen(&mut self, bits: u32) {
        for (value, count) in std::mem::take(&mut self.counts) {
            *self.counts.entry(round_down(value, bits)).or_default() += count;
        }
    }

    /// The figures, each divided by `unit`.
    pub fn spread(&self, unit: f64) -> Spread {
        let counts = Spread { count: self.count, missing: self.missing, ..Spread::default() };
        let Some((min, max)) = self.range else { return counts };
        let mut values: Vec<_> =
            self.counts.iter().map(|(value, count)| (*value, *count)).collect();
        values.sort_unstable();
        let percentile = |percent: u64| {
            let (rank, mut seen) = ((self.count * percent).div_ceil(100), 0);
            let reached = values.iter().find(|(_, count)| {
                seen += count;
                seen >= rank
            });
            reached.map(|&(value, _)| value.max(min) as f64 / unit)
        };
        Spread {
            sum: Some(self.sum as f64 / unit),
            min: Some(min as f64 / unit),
            max: Some(max as f64 / unit),
            mean: Some(self.sum as f64 / unit / self.count as f64),
            p50: percentile(50),
            p95: percentile(95),
            p99: percentile(99),
            ..counts
        }
    }
}
