//! Counts like calls in one record, so that a process that reads a million times costs a few lines.

use foldhash::HashMap;

use crate::evidence::Time;
use crate::evidence::activity::Activity;

/// The most rows in any of the recorder's tables.
pub const MAX_ROWS: usize = 16384;

/// Records in the order of their first calls, each under the bytes that make calls alike.
#[derive(Default)]
pub struct Repeats {
    places: HashMap<Box<[u8]>, usize>,
    rows: Vec<Activity>,
    oldest: Option<Time>,
}

impl Repeats {
    pub fn find(&mut self, key: &[u8]) -> Option<&mut Activity> {
        self.rows.get_mut(*self.places.get(key)?)
    }

    /// Adds a record, which later calls with its key are counted in.
    pub fn push(&mut self, key: Option<&[u8]>, record: Activity) {
        self.places.extend(key.map(|key| (key.into(), self.rows.len())));
        self.oldest.get_or_insert(record.time);
        self.rows.push(record);
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() >= MAX_ROWS
    }

    pub fn oldest(&self) -> Option<Time> {
        self.oldest
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Activity> {
        if self.oldest.take().is_some() {
            self.places.clear();
        }
        self.rows.drain(..)
    }
}
