//! The signals that end a capture, and their way on to a launched command.

use std::io;
use std::process::{Child, ExitStatus};
use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::runtime::Runtime;
use tokio::signal::unix::{self, SignalKind};

pub struct Signals([unix::Signal; 3]);

impl Signals {
    pub fn new() -> io::Result<Self> {
        let watch = |signal: Signal| unix::signal(SignalKind::from_raw(signal as i32));
        Ok(Self([watch(Signal::SIGINT)?, watch(Signal::SIGTERM)?, watch(Signal::SIGHUP)?]))
    }

    pub async fn next(&mut self) -> Signal {
        let [interrupt, terminate, hang_up] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::SIGINT,
            _ = terminate.recv() => Signal::SIGTERM,
            _ = hang_up.recv() => Signal::SIGHUP,
        }
    }
}

/// Passes a signal on to the command, unless it is a Ctrl-C that the terminal has sent to both.
pub fn pass_on(signal: Signal, child: u32) {
    let foreground = std::fs::File::open("/dev/tty")
        .ok()
        .and_then(|terminal| nix::unistd::tcgetpgrp(terminal).ok());
    if signal != Signal::SIGINT || foreground != Some(nix::unistd::getpgrp()) {
        // The child has not been waited for, so its pid cannot be another's.
        let _ = kill(Pid::from_raw(child as i32), signal);
    }
}

/// A command whose capture has ended. It may still be running.
pub struct Launched {
    pub(super) child: Child,
    pub(super) signals: Signals,
    pub(super) runtime: Arc<Runtime>,
}

impl Launched {
    /// Signals go on being passed to the command, those that came while the evidence was sealed too.
    pub fn wait(mut self) -> io::Result<ExitStatus> {
        self.runtime.block_on(async {
            let mut changes = unix::signal(SignalKind::child())?;
            loop {
                if let Some(status) = self.child.try_wait()? {
                    return Ok(status);
                }
                tokio::select! {
                    signal = self.signals.next() => pass_on(signal, self.child.id()),
                    _ = changes.recv() => {}
                }
            }
        })
    }
}
