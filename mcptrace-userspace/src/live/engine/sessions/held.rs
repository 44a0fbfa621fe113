//! What a stream said before it was known to be MCP. If it never is, none of it reaches the evidence.

use std::collections::VecDeque;

use super::draft::Draft;
use crate::evidence::{Gap, GapReason, Record};

/// A log stream is never MCP, so little of its text is worth keeping.
const MAX_TEXT: usize = 256 << 10;

/// The memory that all streams hold together, and its bound.
pub struct Budget {
    pub used: usize,
    pub limit: usize,
}

#[derive(Default)]
pub struct Held {
    drafts: VecDeque<Draft>,
    weight: usize,
    /// The messages among the drafts.
    messages: usize,
    /// The bytes that were dropped to keep within bounds.
    dropped: u64,
}

fn weight(draft: &Draft) -> usize {
    size_of::<Draft>() + size_of::<Record>() + draft.length()
}

impl Held {
    pub fn push(&mut self, draft: Draft, budget: &mut Budget) {
        self.weight += weight(&draft);
        budget.used += weight(&draft);
        self.messages += usize::from(draft.is_clean_message());
        self.drafts.push_back(draft);
        while (budget.used > budget.limit
            || self.weight > if self.messages == 0 { MAX_TEXT } else { budget.limit / 2 })
            && let Some(oldest) = self.drafts.pop_front()
        {
            self.weight -= weight(&oldest);
            budget.used -= weight(&oldest);
            self.messages -= usize::from(oldest.is_clean_message());
            self.dropped += oldest.length() as u64;
        }
    }

    /// Takes out everything, and the gap for what was dropped before it.
    pub fn take(&mut self, budget: &mut Budget) -> (Option<Gap>, VecDeque<Draft>) {
        let Self { drafts, weight, dropped, .. } = std::mem::take(self);
        budget.used -= weight;
        let detail = "data before the first MCP message overflowed the buffer and was dropped";
        let gap = || Gap { bytes: Some(dropped), ..Gap::new(GapReason::HeldLimit, detail) };
        ((dropped > 0).then(gap), drafts)
    }
}
