//! Waiting for a condition, on a machine that may be heavily loaded.

use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before the test counts it as hung.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Polls until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        let waited = started.elapsed();
        assert!(waited < PATIENCE, "gave up waiting for {what}");
        thread::sleep((waited / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}
