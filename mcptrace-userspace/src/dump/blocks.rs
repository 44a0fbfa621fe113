//! Sets of blocks. The sweep keeps these and not its hits, so that its memory does not grow with their number.

use std::collections::BTreeMap;
use std::ops::Range;

use super::memory::BLOCK;

/// A sparse bitmap. A [`BLOCK`] is named by any address in it.
#[derive(Default)]
pub struct BlockSet(BTreeMap<u64, u64>);

const GROUP: u64 = 64 * BLOCK;

fn bit(address: u64) -> u64 {
    1 << (address % GROUP / BLOCK)
}

impl BlockSet {
    pub fn insert(&mut self, address: u64) {
        *self.0.entry(address / GROUP).or_default() |= bit(address);
    }

    pub fn contains(&self, address: u64) -> bool {
        self.0.get(&(address / GROUP)).is_some_and(|bits| bits & bit(address) != 0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(group, bits)| *self.0.entry(group).or_default() |= bits);
    }

    /// The first address of each block that overlaps `range`, in order.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = u64> {
        let (low, high) = (range.start / GROUP, range.end / GROUP);
        // Each page of each process is asked about, and one look-up is quicker than a range.
        let only = (low == high).then(|| self.0.get_key_value(&low)).flatten();
        let several = (low != high).then(|| self.0.range(low..=high));
        let groups = only.into_iter().chain(several.into_iter().flatten());
        let first = range.start - range.start % BLOCK;
        groups
            .flat_map(|(&group, &bits)| {
                let rests =
                    std::iter::successors(Some(bits), |bits| Some(bits & bits.wrapping_sub(1)));
                let rests = rests.take_while(|&bits| bits != 0);
                rests.map(move |bits| group * GROUP + u64::from(bits.trailing_zeros()) * BLOCK)
            })
            .filter(move |block| (first..range.end).contains(block))
    }
}

impl FromIterator<u64> for BlockSet {
    fn from_iter<I: IntoIterator<Item = u64>>(addresses: I) -> Self {
        let mut set = Self::default();
        addresses.into_iter().for_each(|address| set.insert(address));
        set
    }
}
