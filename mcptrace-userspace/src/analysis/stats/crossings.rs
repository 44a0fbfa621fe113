//! Counts a call that crosses a bridge, gateway or proxy once.
//!
//! The outermost side that passes the filters is the one that counts, because it is what the caller saw. An inner side
//! also counts where the table is by session, server or pid and puts it in another *place* than the sides around it.

use foldhash::HashMap;

use crate::analysis::calls::Call;
use crate::analysis::recent::Recent;

/// The inner calls that may wait at once. Further ones are taken to be counted by their outer call.
const MAX_WAITING: usize = 50_000;

/// A hash of the values that tell the sides of a call apart.
type Place = u64;

#[derive(Default)]
pub struct Crossings {
    /// The inner calls that passed the filters, by the `seq` of the outer call that is still open.
    waiting: HashMap<u64, Vec<(Place, Call)>>,
    waiting_count: usize,
    /// For inner calls that outlast their outer call: its place, or `None` if it did not pass.
    ended: Recent<u64, Option<Place>, 4096>,
}

impl Crossings {
    /// Takes a side of a call, with its place if it passed the filters, and gives the sides that are now to be counted.
    pub fn add(&mut self, call: Call, place: Option<Place>) -> Vec<Call> {
        let mut sides = self.waiting.remove(&call.seq).unwrap_or_default();
        self.waiting_count -= sides.len();
        sides.retain(|(inner, _)| Some(*inner) != place);
        if call.inner.is_some() {
            self.ended.put(call.seq, place);
        }
        let outer = call.outer.as_ref().map(|outer| outer.call.seq);
        sides.splice(..0, place.map(|place| (place, call)));
        match outer.map(|seq| (seq, self.ended.get(&seq))) {
            None => {}
            Some((_, Some(outer))) => sides.retain(|(inner, _)| Some(*inner) != *outer),
            Some((seq, None)) => {
                if !sides.is_empty() && self.waiting_count < MAX_WAITING {
                    self.waiting_count += sides.len();
                    self.waiting.entry(seq).or_default().append(&mut sides);
                }
                sides.clear();
            }
        }
        sides.into_iter().map(|(_, call)| call).collect()
    }
}
