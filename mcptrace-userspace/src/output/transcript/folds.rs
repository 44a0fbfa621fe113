//! Holds back the activity that matters only if something goes wrong.

use std::collections::VecDeque;

use crate::analysis::calls::Call;
use crate::analysis::masked::Masked;
use crate::analysis::recent::Recent;
use crate::evidence::Time;

/// The lines that one call shows as they come. Its further ones are folded.
const MAX_SHOWN: u64 = 20;
/// The latest failures that are kept of each call and each process.
const MAX_KEPT: usize = 8;

pub struct Folded {
    pub seq: u64,
    pub time: Time,
    pub text: Masked,
}

#[derive(Default)]
pub struct Fold {
    shown: u64,
    pub count: u64,
    pub failures: VecDeque<Folded>,
}

impl Fold {
    fn add(&mut self, line: Folded, failed: bool) {
        self.count += 1;
        if failed {
            self.failures.drain(..(self.failures.len() + 1).saturating_sub(MAX_KEPT));
            self.failures.push_back(line);
        }
    }
}

#[derive(Default)]
pub struct Folds {
    /// By the call's `seq`, and for what happened outside any call, by pid.
    calls: Recent<u64, Fold, 1024>,
    processes: Recent<u32, Fold, 1024>,
    /// The lines that were folded and have not been shown since.
    pub total: u64,
}

impl Folds {
    /// Whether a call has room for another line, which it then counts. What a server does as it starts has none.
    pub fn has_room(&mut self, call: &Call) -> bool {
        let fold = self.calls.or_default(&call.seq);
        fold.shown += 1;
        fold.shown <= MAX_SHOWN && !call.is_start_up()
    }

    pub fn add(&mut self, call: Option<&Call>, pid: u32, line: Folded, failed: bool) {
        self.total += 1;
        match call {
            Some(call) => self.calls.or_default(&call.seq).add(line, failed),
            None => self.processes.or_default(&pid).add(line, failed),
        }
    }

    pub fn take_call(&mut self, call: &Call) -> Option<Fold> {
        self.calls.remove(&call.seq).filter(|fold| fold.count > 0)
    }

    pub fn take_process(&mut self, pid: u32) -> Option<Fold> {
        self.processes.remove(&pid)
    }
}
