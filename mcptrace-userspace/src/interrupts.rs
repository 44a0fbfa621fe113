//! The signals that ask a command to finish.
//!
//! Once watched, they never get their default action back: one that came as the command was ending anyway would take
//! its closing lines and its exit status.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts;

pub const SIGNALS: &[i32] = &[
    consts::SIGINT,
    consts::SIGTERM,
    #[cfg(unix)]
    consts::SIGHUP,
];

#[derive(Default)]
pub struct Interrupts(Arc<AtomicBool>);

impl Interrupts {
    pub fn watch() -> io::Result<Self> {
        let watched = Self::default();
        for signal in SIGNALS {
            signal_hook::flag::register(*signal, watched.0.clone())?;
        }
        Ok(watched)
    }

    /// Whether one has come since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}
