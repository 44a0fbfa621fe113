//! The latest lines of processes that are not known to be servers.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::evidence::Log;

/// The memory for one process's lines, and for all of them.
const PER_PROCESS: usize = 128 << 10;
const TOTAL: usize = 16 << 20;

#[derive(Default)]
struct Backlog {
    logs: VecDeque<Log>,
    weight: usize,
}

#[derive(Default)]
pub struct Held {
    backlogs: HashMap<u32, Backlog>,
    weight: usize,
}

fn weight(log: &Log) -> usize {
    size_of::<Log>() + log.bytes().len()
}

impl Held {
    /// Keeps a line, in place of its process's oldest ones if need be. The oldest that is left counts them as skipped.
    pub fn add(&mut self, log: Log) {
        let backlog = self.backlogs.entry(log.pid).or_default();
        backlog.weight += weight(&log);
        self.weight += weight(&log);
        backlog.logs.push_back(log);
        while backlog.weight > PER_PROCESS
            && let Some(oldest) = backlog.logs.pop_front()
        {
            backlog.weight -= weight(&oldest);
            self.weight -= weight(&oldest);
            if let Some(next) = backlog.logs.front_mut() {
                let dropped = oldest.skipped.unwrap_or(0) + oldest.bytes().len() as u64;
                next.skipped = Some(next.skipped.unwrap_or(0) + dropped);
            }
        }
        if self.weight > TOTAL {
            self.drop_quietest_half();
        }
    }

    /// A process that has just written is the likeliest to turn out to be a server that is starting.
    fn drop_quietest_half(&mut self) {
        let latest = |(pid, backlog): (&u32, &Backlog)| Some((backlog.logs.back()?.time, *pid));
        let mut by_age: Vec<_> = self.backlogs.iter().filter_map(latest).collect();
        by_age.sort_unstable();
        by_age[..by_age.len().div_ceil(2)].iter().for_each(|(_, pid)| self.forget(*pid));
    }

    pub fn forget(&mut self, pid: u32) {
        self.weight -= self.backlogs.remove(&pid).map_or(0, |backlog| backlog.weight);
    }

    /// Removes the lines of the processes that are `wanted`, and gives them in the order of their times.
    pub fn take(&mut self, wanted: impl Fn(u32) -> bool) -> Vec<Log> {
        let taken = self.backlogs.extract_if(|pid, _| wanted(*pid));
        let mut logs: Vec<_> = taken.flat_map(|(_, backlog)| backlog.logs).collect();
        self.weight -= logs.iter().map(weight).sum::<usize>();
        logs.sort_by_key(|log| log.time);
        logs
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::evidence::Time;

    fn line(pid: u32, time: i64) -> Log {
        Log { pid, time: Some(Time(time)), ..Log::default() }.with_bytes(vec![b'x'; 1000])
    }

    #[test]
    fn a_noisy_process_loses_its_own_oldest_lines_and_no_others() {
        let mut held = Held::default();
        held.add(line(1, 0));
        (1..=1000).for_each(|time| held.add(line(2, time)));
        let noisy = held.take(|pid| pid == 2);
        assert_eq!(noisy.last().unwrap().time, Some(Time(1000)));
        assert_eq!(noisy[0].skipped, Some(1000 * (1000 - noisy.len() as u64)));
        assert_eq!(held.take(|_| true), [line(1, 0)]);
        assert_eq!(held.weight, 0);
    }

    #[test]
    fn many_processes_cannot_exhaust_memory() {
        let mut held = Held::default();
        (0..40_000).for_each(|pid| held.add(line(pid, pid.into())));
        let left = held.take(|_| true);
        assert!(left.len() * 1000 <= TOTAL);
        assert_eq!(left.last().unwrap().pid, 39_999);
    }
}
