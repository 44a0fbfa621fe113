//! What a stream said before it was known to be MCP. If it never is, none of it reaches the evidence.

use std::collections::VecDeque;

use super::outbox::Item;

/// A log stream is never MCP, so little of its text is worth keeping.
const MAX_TEXT: usize = 256 << 10;

#[derive(Default)]
pub struct Held {
    items: VecDeque<Item>,
    weight: usize,
    messages: usize,
    /// The bytes that were dropped to keep within bounds.
    pub dropped: u64,
}

impl Held {
    /// `total` is the weight held by all streams, which is kept near `budget`.
    pub fn push(&mut self, item: Item, total: &mut usize, budget: usize) {
        self.weight += item.weight();
        *total += item.weight();
        self.messages += usize::from(item.message().is_some());
        self.items.push_back(item);
        let over = |held: &Self, total: usize| {
            total > budget || held.weight > if held.messages == 0 { MAX_TEXT } else { budget / 2 }
        };
        while over(self, *total)
            && let Some(oldest) = self.pop(total)
        {
            self.dropped += oldest.length() as u64;
        }
    }

    pub fn pop(&mut self, total: &mut usize) -> Option<Item> {
        let item = self.items.pop_front()?;
        self.weight -= item.weight();
        *total -= item.weight();
        self.messages -= usize::from(item.message().is_some());
        Some(item)
    }

    /// Drops everything, and counts the messages among it.
    pub fn discard(self, total: &mut usize) -> u64 {
        *total -= self.weight;
        self.messages as u64
    }
}
