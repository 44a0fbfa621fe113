//! What `live` and `diagnose` share: one capture, on this host or another, into a destination.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::destination::{Destination, OutputArgs};
use super::live::{CaptureArgs, TargetArgs};
use super::remote::{self, RemoteArgs};
use crate::evidence::Summary;

/// The exit status where a command was to be traced and the tracer failed.
pub const TRACER_FAILED: u8 = 125;

pub struct Plan<'a> {
    pub target: &'a TargetArgs,
    pub all: bool,
    pub capture: &'a CaptureArgs,
    pub remote: &'a RemoteArgs,
    /// Zero means until stopped, as `None` does.
    pub duration: Option<Duration>,
    /// Set where activity is recorded.
    pub slow: Option<Duration>,
    pub dns: bool,
}

pub struct Traced {
    pub summary: Summary,
    pub command: Launched,
}

/// A command that was traced, and may outlast its capture.
pub enum Launched {
    Nothing,
    #[cfg(live)]
    Here(crate::live::Launched),
    Remote(remote::Connection),
}

impl Plan<'_> {
    pub fn launches(&self) -> bool {
        !self.target.command.is_empty()
    }

    pub fn check(&self, output: &OutputArgs) -> Result<()> {
        ensure!(
            !(self.launches() && output.json),
            "--json would mix with the command's output; use -o FILE"
        );
        output.check()
    }

    /// Tells a failure of the tracer from one of the command.
    pub fn status(&self, result: Result<ExitCode>) -> Result<ExitCode> {
        match result {
            Err(error) if self.launches() => Ok(super::fail(&error, TRACER_FAILED)),
            result => result,
        }
    }

    /// `open` is called once the probes are attached, so that a failure before that leaves no file.
    pub fn trace(&self, open: impl FnOnce() -> Result<Destination>) -> Result<Traced> {
        let open = || {
            let mut destination = open()?;
            destination.limit = self.capture.max_output;
            Ok(destination)
        };
        match &self.remote.host {
            Some(host) => remote::trace(host, self.remote.port, &self.arguments(), open),
            None => self.trace_here(open),
        }
    }

    /// The arguments of `live` that make the same capture on another host.
    fn arguments(&self) -> Vec<String> {
        let (target, capture) = (self.target, self.capture);
        let switches = [
            ("--all", self.all),
            ("--no-children", target.no_children),
            ("--detach", target.detach),
            ("--no-tls", capture.no_tls),
            ("--activity", self.slow.is_some()),
            ("--no-dns", !self.dns),
        ];
        let times = [("duration", self.duration), ("slow", self.slow)];
        let numbers = [
            ("max-message", capture.limits.max_message),
            ("max-depth", capture.limits.max_depth),
            ("max-held", capture.max_held),
            ("max-targets", capture.max_targets as usize),
            ("ring-size", capture.ring_size),
        ];
        let mut words: Vec<_> =
            switches.iter().filter(|(_, on)| *on).map(|(name, _)| name.to_string()).collect();
        words.extend(
            times.iter().filter_map(|(name, time)| {
                Some(format!("--{name}={}us", time.as_ref()?.as_micros()))
            }),
        );
        words.extend(numbers.map(|(name, number)| format!("--{name}={number}")));
        words.extend(target.pid.iter().map(|pid| format!("--pid={pid}")));
        words.extend(target.user.iter().map(|user| format!("--user={user}")));
        words.extend(self.launches().then(|| "--".into()));
        words.extend_from_slice(&target.command);
        words
    }

    #[cfg(not(live))]
    fn trace_here(&self, _: impl FnOnce() -> Result<Destination>) -> Result<Traced> {
        Err(super::needs_linux("live capture"))
    }

    #[cfg(live)]
    fn trace_here(&self, open: impl FnOnce() -> Result<Destination>) -> Result<Traced> {
        let evidence = self.remote.remote_end.then(remote::become_remote_end).transpose()?;
        let capture = crate::live::Capture::start(self.options())?;
        let mut destination = open()?;
        evidence.into_iter().for_each(|stream| destination.divert(stream));
        let ending = capture.run(&mut destination)?;
        let command = ending.command.filter(|_| !self.target.detach);
        Ok(Traced {
            summary: destination.finish(&ending.counts)?,
            command: command.map_or(Launched::Nothing, Launched::Here),
        })
    }

    #[cfg(live)]
    fn options(&self) -> crate::live::Options {
        use crate::live::{ActivityOptions, Options, Target};
        let options = options(self.target, self.capture);
        Options {
            target: if self.all { Target::All } else { options.target },
            duration: self.duration.filter(|duration| !duration.is_zero()),
            activity: self.slow.map(|slow| ActivityOptions { slow, dns: self.dns }),
            ..options
        }
    }
}

/// A capture of messages alone, until its targets end.
#[cfg(live)]
pub fn options(target: &TargetArgs, capture: &CaptureArgs) -> crate::live::Options {
    use crate::live::{Options, Target};
    Options {
        target: match target.command.as_slice() {
            [] => Target::Pids(target.pid.clone()),
            command => Target::Command(command.to_vec(), target.user.clone()),
        },
        children: !target.no_children,
        duration: None,
        tls: !capture.no_tls,
        activity: None,
        detach: target.detach,
        max_targets: capture.max_targets,
        ring_size: capture.ring_size,
        max_held: capture.max_held,
        limits: capture.limits.limits(),
    }
}

impl Launched {
    /// Waits for the command, and gives its status as a shell would.
    pub fn status(self) -> Result<ExitCode> {
        match self {
            Self::Nothing => Ok(ExitCode::SUCCESS),
            Self::Remote(connection) => connection.status(),
            #[cfg(live)]
            Self::Here(command) => {
                use std::os::unix::process::ExitStatusExt;
                let status = command.wait()?;
                let code = status.code().or(status.signal().map(|signal| 128 + signal));
                Ok(ExitCode::from(code.unwrap_or(1) as u8))
            }
        }
    }
}
