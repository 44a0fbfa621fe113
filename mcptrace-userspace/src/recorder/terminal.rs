//! The terminal that the tracer shares with a command that it started.
//!
//! A full-screen program puts its terminal in raw mode. Lines that are printed meanwhile would be drawn across it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Standard error's terminal. It is nobody else's until [`Terminal::share`] is called.
#[derive(Default)]
pub struct Terminal {
    shared: AtomicBool,
}

impl Terminal {
    /// Call it before the command runs. Raw mode says nothing of the command if the terminal is in it already, or if
    /// the tracer is a background job, whose shell uses raw mode for its prompt.
    pub fn share(&self) {
        self.shared.store(!is_raw() && !is_in_background(), Relaxed);
    }

    /// The command has ended, or is no longer waited for.
    pub fn take_back(&self) {
        self.shared.store(false, Relaxed);
    }

    pub fn is_shared(&self) -> bool {
        self.shared.load(Relaxed)
    }

    /// Whether the command has the terminal in raw mode now.
    pub fn is_taken(&self) -> bool {
        self.is_shared() && is_raw()
    }
}

#[cfg(live)]
fn is_raw() -> bool {
    use nix::sys::termios::{LocalFlags, tcgetattr};
    tcgetattr(std::io::stderr()).is_ok_and(|mode| !mode.local_flags.contains(LocalFlags::ICANON))
}

#[cfg(live)]
fn is_in_background() -> bool {
    nix::unistd::tcgetpgrp(std::io::stderr()).is_ok_and(|group| group != nix::unistd::getpgrp())
}

#[cfg(not(live))]
fn is_raw() -> bool {
    false
}

#[cfg(not(live))]
fn is_in_background() -> bool {
    false
}
