//! Live capture: the probes, their targets, and the loop that turns their events into evidence.

mod activity;
mod capture;
pub mod discover;
pub mod doctor;
mod engine;
mod event;
mod launch;
mod probe_log;
mod probes;
mod procfs;
mod tls;

use std::io;
use std::time::Duration;

pub use activity::Options as ActivityOptions;
pub use capture::Capture;
pub use launch::Launched;

use crate::evidence::{Process, Sink, Time};
use crate::protocol::Limits;

/// What to trace.
#[derive(Clone, Debug)]
pub enum Target {
    Pids(Vec<u32>),
    /// A program and its arguments, and the user to run it as if not the one who ran `sudo`.
    Command(Vec<String>, Option<String>),
    All,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub target: Target,
    pub children: bool,
    pub duration: Option<Duration>,
    pub tls: bool,
    pub activity: Option<ActivityOptions>,
    /// Whether a signal leaves a launched command running, and is not passed on to it.
    pub detach: bool,
    pub max_targets: u32,
    pub ring_size: usize,
    pub max_held: usize,
    pub limits: Limits,
}

/// Where a capture's records go.
pub trait Output: Sink {
    /// Called several times a second, to flush. False ends the capture.
    fn tick(&mut self, now: Time) -> io::Result<bool>;

    /// Whether the next record should begin a new file. `reply`: it would then be parted from its request.
    fn should_rotate(&self, _reply: bool) -> bool {
        false
    }

    /// Begins a new file at `time`, with the processes that are there.
    fn rotate(&mut self, _time: Time, _present: Vec<Process>) -> io::Result<()> {
        Ok(())
    }
}
