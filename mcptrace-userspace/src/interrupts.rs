//! The signals that ask a command to finish.
//!
//! Once watched, they never get their default action back: one that came as the command was ending anyway would take
//! its closing lines and its exit status.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};

/// Ctrl-C, SIGTERM, and a hang-up unless the command runs under `nohup`.
pub fn numbers() -> impl Iterator<Item = i32> {
    [SIGINT, SIGTERM].into_iter().chain(hang_up())
}

#[cfg(unix)]
fn hang_up() -> Option<i32> {
    // SAFETY: all zeros are a valid action, and with no new one the call only reads the present one into it.
    let action = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action);
        action
    };
    (action.sa_sigaction != libc::SIG_IGN).then_some(libc::SIGHUP)
}

#[cfg(not(unix))]
fn hang_up() -> Option<i32> {
    None
}

/// For a loop that polls.
#[derive(Default)]
pub struct Interrupts(Arc<AtomicBool>);

impl Interrupts {
    pub fn watch() -> io::Result<Self> {
        let watched = Self::default();
        for signal in numbers() {
            signal_hook::flag::register(signal, watched.0.clone())?;
        }
        Ok(watched)
    }

    /// Whether one has come since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

/// For a loop that awaits.
#[cfg(unix)]
pub struct Signals(Vec<(i32, tokio::signal::unix::Signal)>);

#[cfg(unix)]
impl Signals {
    pub fn watch() -> io::Result<Self> {
        let watch = |number: i32| Ok((number, tokio::signal::unix::signal(number.into())?));
        numbers().map(watch).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> i32 {
        use std::task::Poll;
        std::future::poll_fn(|context| {
            let mut come = self.0.iter_mut().filter_map(|(number, signal)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            come.next().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
