//! The terminal that the tracer shares with a command that it started.
//!
//! A full-screen program puts its terminal in raw mode. Lines that are printed meanwhile would be drawn across it.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Standard error's terminal.
#[derive(Default)]
pub struct Terminal {
    /// The mode that it had before the command, for as long as it is shared.
    before: Mutex<Option<Mode>>,
}

impl Terminal {
    /// Call it before the command runs. Raw mode says nothing of the command if the terminal is in it already, or if
    /// the tracer is a background job, whose shell uses raw mode for its prompt.
    pub fn share(&self) {
        *self.before() = Mode::in_foreground().filter(|mode| !mode.is_raw());
    }

    /// The command has ended. One that crashed has left raw mode on, in which the transcript could not be read.
    pub fn restore(&self) {
        let is_taken = self.is_taken();
        self.before().take().filter(|_| is_taken).iter().for_each(Mode::set);
    }

    /// The command is no longer waited for, and may still be using the terminal.
    pub fn stop_sharing(&self) {
        *self.before() = None;
    }

    pub fn is_shared(&self) -> bool {
        self.before().is_some()
    }

    /// Whether the command has the terminal in raw mode now.
    pub fn is_taken(&self) -> bool {
        self.is_shared() && Mode::current().is_some_and(|mode| mode.is_raw())
    }

    fn before(&self) -> MutexGuard<'_, Option<Mode>> {
        self.before.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(live)]
struct Mode(nix::sys::termios::Termios);

#[cfg(live)]
impl Mode {
    fn current() -> Option<Self> {
        nix::sys::termios::tcgetattr(std::io::stderr()).ok().map(Self)
    }

    /// The current mode, unless this process is a background job.
    fn in_foreground() -> Option<Self> {
        let foreground = nix::unistd::tcgetpgrp(std::io::stderr());
        Self::current().filter(|_| !foreground.is_ok_and(|group| group != nix::unistd::getpgrp()))
    }

    fn is_raw(&self) -> bool {
        !self.0.local_flags.contains(nix::sys::termios::LocalFlags::ICANON)
    }

    /// A background job that set the mode would be stopped. A terminal that has hung up needs no mode.
    fn set(&self) {
        use nix::sys::termios::{SetArg, tcsetattr};
        if Self::in_foreground().is_some() {
            let _ = tcsetattr(std::io::stderr(), SetArg::TCSANOW, &self.0);
        }
    }
}

/// A build with no live capture starts no command.
#[cfg(not(live))]
enum Mode {}

#[cfg(not(live))]
impl Mode {
    fn current() -> Option<Self> {
        None
    }

    fn in_foreground() -> Option<Self> {
        None
    }

    fn is_raw(&self) -> bool {
        match *self {}
    }

    fn set(&self) {}
}
