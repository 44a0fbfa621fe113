//! `mcptrace live`.

use std::process::ExitCode;
use std::time::Duration;

use super::args::{LimitArgs, size};
use super::destination::OutputArgs;

/// Show the MCP traffic of running processes, through eBPF (Linux, as root)
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
    /// Trace every MCP session on this host
    #[arg(long, group = "target")]
    all: bool,
    /// Stop after this long, such as 30s or 5m
    #[arg(long, value_name = "TIME", value_parser = super::args::duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    capture: CaptureArgs,
}

const EXAMPLES: &str = "\
Examples:
  sudo mcptrace live --pid 4242                    a running agent or server, and its children
  sudo mcptrace live -o live.jsonl -- node app.js  a command, from its first byte, keeping the evidence
  sudo mcptrace live --all --duration 5m           every session on this host

With -- COMMAND the transcript goes to standard error, and the exit status is the command's (125: the tracer failed).";

/// The processes to trace.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(group(clap::ArgGroup::new("target").required(true)))]
pub struct TargetArgs {
    /// Trace these processes, with all their threads and descendants
    #[arg(long, value_name = "PID", num_args = 1.., value_delimiter = ',', group = "target")]
    pub pid: Vec<u32>,
    /// Run this command and trace it; it keeps standard input and output
    #[arg(last = true, value_name = "COMMAND", group = "target")]
    pub command: Vec<String>,
    /// Do not trace descendants
    #[arg(long)]
    pub no_children: bool,
    /// Run the command as this user [default: the one who ran sudo]
    #[arg(long, value_name = "NAME", requires = "command")]
    pub user: Option<String>,
    /// When the capture ends, leave the command running and exit
    #[arg(long, requires = "command")]
    pub detach: bool,
}

/// How to capture.
#[derive(clap::Args, Clone, Debug)]
pub struct CaptureArgs {
    /// Put no probes on TLS libraries (probes patch a target's code while they are attached)
    #[arg(long)]
    pub no_tls: bool,
    #[command(flatten)]
    pub limits: LimitArgs,
    /// The most held for unfinished messages, all streams together
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    pub max_held: usize,
    /// The kernel's buffer; a burst beyond it is lost, and counted
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = size)]
    pub ring_size: usize,
    /// End the capture when the evidence reaches this size
    #[arg(long, value_name = "SIZE", value_parser = size, requires = "output")]
    pub max_output: Option<usize>,
}

#[cfg(not(live))]
pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    Err(super::needs_linux("live capture"))
}

#[cfg(live)]
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut options = options(&args.target, &args.capture, args.duration);
    if args.all {
        options.target = crate::live::Target::All;
    }
    let launches = !args.target.command.is_empty();
    match trace(options, &args) {
        Err(error) if launches => Ok(super::fail(&error, TRACER_FAILED)),
        result => result,
    }
}

/// The exit status where a command was to be traced and the tracer failed.
#[cfg(live)]
pub const TRACER_FAILED: u8 = 125;

#[cfg(live)]
pub fn options(
    target: &TargetArgs,
    capture: &CaptureArgs,
    duration: Option<Duration>,
) -> crate::live::Options {
    use crate::live::Target;
    crate::live::Options {
        target: match target.command.as_slice() {
            [] => Target::Pids(target.pid.clone()),
            command => Target::Command(command.to_vec(), target.user.clone()),
        },
        children: !target.no_children,
        duration: duration.filter(|duration| !duration.is_zero()),
        tls: !capture.no_tls,
        detach: target.detach,
        ring_size: capture.ring_size,
        max_held: capture.max_held,
        limits: capture.limits.limits(),
    }
}

#[cfg(live)]
fn trace(options: crate::live::Options, args: &Args) -> anyhow::Result<ExitCode> {
    use super::destination::{Destination, Screen};
    let launches = !args.target.command.is_empty();
    anyhow::ensure!(
        !(launches && args.output.json),
        "--json would mix with the command's output; use -o FILE"
    );
    args.output.check()?;
    let capture = crate::live::Capture::start(options)?;
    let mut destination =
        Destination::open(&args.output, if launches { Screen::Stderr } else { Screen::Stdout })?;
    destination.limit = args.capture.max_output;
    if !launches && !args.output.quiet {
        super::say("tracing; Ctrl-C stops");
    }
    let ending = capture.run(&mut destination)?;
    let summary = destination.finish(&ending.counts)?;
    if summary.counts["messages"] == 0 && !args.output.quiet {
        super::say(match summary.counts["undecided_messages"] {
            0 => "no MCP traffic was seen on the pipes and sockets of the traced processes".into(),
            count => format!(
                "{count} JSON-RPC messages were left out, because none had a method of MCP's"
            ),
        });
    }
    command_status(ending.child.filter(|_| !args.target.detach))
}

/// Waits for a launched command, and gives its status as a shell would.
#[cfg(live)]
pub fn command_status(child: Option<std::process::Child>) -> anyhow::Result<ExitCode> {
    use std::os::unix::process::ExitStatusExt;
    let Some(mut child) = child else { return Ok(ExitCode::SUCCESS) };
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the default action is always a valid one. The evidence is sealed, so a signal may end the wait.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    let status = child.wait()?;
    Ok(ExitCode::from(
        status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    ))
}
