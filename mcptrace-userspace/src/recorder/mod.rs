//! A capture's life: its description, the tracer on this host or another, and the files and streams that its records
//! go to. The command line and the MCP server both make captures through it.

mod description;
mod destination;
mod rotation;
mod spool;
mod ssh;
mod store;
mod terminal;
mod write_behind;

use std::process::ExitCode;

use anyhow::Result;
pub use description::{Description, MessageLimits, Remote, Settings, Targets};
pub use destination::{Destination, Screen, View};
pub use rotation::Rotation;
pub use store::EvidenceFile;

use crate::evidence::Summary;

/// The exit status where a command was to be traced and the tracer failed.
pub const TRACER_FAILED: u8 = 125;

/// What a capture leaves.
pub struct Recorded {
    pub summary: Summary,
    pub command: Launched,
}

/// A command that was traced, and may outlast its capture.
pub enum Launched {
    /// There was no command, or it has been waited for.
    Ended(ExitCode),
    #[cfg(live)]
    Here(crate::live::Launched),
    Remote(ssh::Connection),
}

/// Makes a capture, and seals its evidence.
///
/// `open` is called once the probes are attached, so that a failure before that leaves no file.
pub fn record<'a>(
    description: &Description,
    open: impl FnOnce() -> Result<Destination<'a>>,
) -> Result<Recorded> {
    let settings = &description.settings;
    let open = || Ok(open()?.storing(settings.store).limited_to(settings.max_output));
    let Some(host) = &description.remote.host else { return record_here(description, open) };
    let (summary, connection) = ssh::record(host, description, open)?;
    let command = connection.map_or(Launched::Ended(ExitCode::SUCCESS), Launched::Remote);
    Ok(Recorded { summary, command })
}

/// Makes a capture on this host for an output that stores and seals the evidence itself. Gives the counts for its
/// summary.
#[cfg(live)]
pub fn record_into(
    description: &Description,
    output: &mut dyn crate::live::Output,
) -> Result<Vec<(crate::evidence::Count, u64)>> {
    Ok(crate::live::Capture::start(description.options())?.run(output)?.counts)
}

#[cfg(not(live))]
fn record_here<'a>(
    _: &Description,
    _: impl FnOnce() -> Result<Destination<'a>>,
) -> Result<Recorded> {
    Err(crate::needs_linux("live capture"))
}

#[cfg(live)]
fn record_here<'a>(
    description: &Description,
    open: impl FnOnce() -> Result<Destination<'a>>,
) -> Result<Recorded> {
    reuse_large_buffers();
    let evidence = description.remote.remote_end.then(ssh::become_remote_end).transpose()?;
    let capture = crate::live::Capture::start(description.options())?;
    let mut destination = open()?;
    evidence.into_iter().for_each(|stream| destination.send_json_to(stream));
    if description.launches() {
        destination.share_terminal();
    }
    let ending = capture.run(&mut destination)?;
    let summary = destination.seal(&ending.counts)?;
    let command = ending.command.filter(|_| !description.targets.detach);
    let mut command = command.map_or(Launched::Ended(ExitCode::SUCCESS), Launched::Here);
    // A full-screen command that outlasts its capture is still drawing, and the last lines must wait for it.
    if !description.targets.detach && destination.terminal_is_taken() {
        command = Launched::Ended(command.status()?);
        crate::live::Output::command_ended(&mut destination);
    }
    destination.close()?;
    Ok(Recorded { summary, command })
}

/// Has glibc keep some freed memory. It would give the buffers of each large message back to the kernel, which then
/// clears new pages for the next.
#[cfg(live)]
fn reuse_large_buffers() {
    // SAFETY: these set two numbers, under the allocator's own lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
    }
}

impl Launched {
    /// Waits for the command, and gives its status as a shell would.
    pub fn status(self) -> Result<ExitCode> {
        match self {
            Self::Ended(status) => Ok(status),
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
