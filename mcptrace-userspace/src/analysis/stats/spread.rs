//! The distribution of one quantity within one group.

use serde::Serialize;

/// Counts each distinct value, so that percentiles are exact until [`Self::coarsen`] trades that for memory.
#[derive(Default)]
pub struct Tally {
    /// Each value and how often it occurs, in order.
    counts: Vec<(u64, u64)>,
    /// The values that are not in `counts` yet. Sorting many at once is quicker than looking each up in a large table.
    pending: Vec<u64>,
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

/// The fewest values that are sorted at once.
const BATCH: usize = 32;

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
        self.pending.push(round_down(value, bits));
        if self.pending.len() >= BATCH.max(self.counts.len() / 4) {
            self.count_pending();
        }
    }

    fn count_pending(&mut self) {
        self.pending.sort_unstable();
        self.counts.reserve_exact(self.pending.len());
        self.counts.extend(self.pending.drain(..).map(|value| (value, 1)));
        // This sort merges two runs in one pass.
        self.counts.sort_by_key(|(value, _)| *value);
        self.join_equal();
    }

    fn join_equal(&mut self) {
        self.counts.dedup_by(|next, kept| {
            let is_equal = next.0 == kept.0;
            kept.1 += if is_equal { next.1 } else { 0 };
            is_equal
        });
    }

    /// How many distinct values it holds in memory, apart from the latest.
    pub fn held(&self) -> usize {
        self.counts.len()
    }

    pub fn coarsen(&mut self, bits: u32) {
        self.count_pending();
        self.counts.iter_mut().for_each(|(value, _)| *value = round_down(*value, bits));
        self.join_equal();
        self.counts.shrink_to_fit();
        self.pending.shrink_to_fit();
    }

    /// The figures, each divided by `unit`.
    pub fn spread(&mut self, unit: f64) -> Spread {
        let counts = Spread { count: self.count, missing: self.missing, ..Spread::default() };
        let Some((min, max)) = self.range else { return counts };
        self.count_pending();
        let percentile = |percent: u64| {
            let (rank, mut seen) = ((self.count * percent).div_ceil(100), 0);
            let reached = self.counts.iter().find(|(_, count)| {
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
