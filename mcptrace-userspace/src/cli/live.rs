//! `mcptrace live`.

use std::process::ExitCode;
use std::time::Duration;

use super::args::LimitArgs;
use super::destination::{Destination, OutputArgs, Screen};
use super::remote::RemoteArgs;
use super::rotation::RotationArgs;
use super::tracing::{self, Plan};
use crate::analysis::diagnosis::DEFAULT_SLOW;
use crate::evidence::Count;
use crate::units::size;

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
    #[arg(long, value_name = "TIME", value_parser = crate::units::duration)]
    duration: Option<Duration>,
    /// Also show the files, programs, connections and slow calls under each MCP call
    #[arg(long, conflicts_with = "all")]
    activity: bool,
    /// With --activity: a system call that takes this long is slow [default: 500ms]
    #[arg(long, value_name = "TIME", value_parser = crate::units::duration, requires = "activity")]
    slow: Option<Duration>,
    /// With --activity: do not read DNS questions and answers
    #[arg(long, requires = "activity")]
    no_dns: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    rotation: RotationArgs,
    #[command(flatten)]
    remote: RemoteArgs,
    #[command(flatten)]
    capture: CaptureArgs,
}

const EXAMPLES: &str = "\
Examples:
  sudo mcptrace live --pid 4242                    a running agent or server, and its children
  sudo mcptrace live -o live.jsonl -- node app.js  a command, from its first byte, keeping the evidence
  sudo mcptrace live --all --duration 5m           every session on this host
  sudo mcptrace live --all -q -o mcp.jsonl --rotate 1GiB --keep 20     for as long as it runs
  sudo mcptrace live --pid 4242 --activity         with the files and connections of each call
  mcptrace live --host me@build7 --pid 4242        on another host, through ssh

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
    /// The most processes that are traced at once
    #[arg(long, value_name = "COUNT", default_value_t = 32768, value_parser = clap::value_parser!(u32).range(1..=1 << 22))]
    pub max_targets: u32,
    /// The kernel's buffer; a burst beyond it is lost, and counted
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = size)]
    pub ring_size: usize,
    /// End the capture when the evidence reaches this size
    #[arg(long, value_name = "SIZE", value_parser = size, requires = "output")]
    pub max_output: Option<usize>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let plan = Plan {
        target: &args.target,
        all: args.all,
        capture: &args.capture,
        remote: &args.remote,
        duration: args.duration,
        slow: args.activity.then(|| args.slow.unwrap_or(DEFAULT_SLOW)),
        dns: !args.no_dns,
    };
    plan.status(trace(&plan, &args.output, &args.rotation))
}

fn trace(plan: &Plan, output: &OutputArgs, rotation: &RotationArgs) -> anyhow::Result<ExitCode> {
    plan.check(output)?;
    let rotation = rotation.plan(output.output.as_deref(), output.force)?;
    let speaks =
        !output.quiet && plan.slow.is_none() && !plan.remote.remote_end && rotation.is_none();
    let screen = if plan.launches() { Screen::Stderr } else { Screen::Stdout };
    let tracing::Traced { summary, command } = plan.trace(|| {
        if !plan.launches() && !output.quiet && !plan.remote.remote_end {
            super::say("tracing; Ctrl-C stops");
        }
        let mut destination = Destination::rotating(output, screen, rotation)?;
        if plan.remote.host.is_none() {
            destination.spool(screen);
        }
        Ok(destination)
    })?;
    if summary.count(Count::Messages) == 0 && speaks {
        super::say(match summary.count(Count::UndecidedMessages) {
            0 => "no MCP traffic was seen on the pipes and sockets of the traced processes".into(),
            count => format!(
                "{count} JSON-RPC messages were left out, because none had a method of MCP's"
            ),
        });
    }
    command.status()
}
