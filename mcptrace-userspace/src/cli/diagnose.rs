//! `mcptrace diagnose`.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::destination::{Destination, OutputArgs, Screen};
use super::flags::Flags;
use super::live::{CaptureArgs, TargetArgs};
use super::remote::RemoteArgs;
use super::tracing::Plan;
use crate::analysis::diagnosis::{DEFAULT_SLOW, Diagnosis, Query, diagnose};
use crate::analysis::envelope::Envelope;
use crate::analysis::inputs::Input;
use crate::analysis::secrets::Masker;
use crate::output::{self, print};

/// How long running processes are watched, unless the user says.
const DEFAULT_DURATION: Duration = Duration::from_secs(30);

/// Find why a process fails or hangs: its files, permissions, network and waits
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Evidence from an earlier diagnose or live --activity; - is standard input
    #[arg(group = "target", conflicts_with_all = ["output", "duration", "host"])]
    evidence: Option<PathBuf>,
    #[command(flatten)]
    target: TargetArgs,
    /// Stop after this long; 0 means when stopped [default: 30s for --pid]
    #[arg(long, value_name = "TIME", value_parser = crate::units::duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    query: Flags<Query>,
    /// Keep the evidence in this file (mode 0600; it holds secrets as they were)
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the output file if it exists
    #[arg(long)]
    force: bool,
    /// Print the result as JSON, with every row
    #[arg(long)]
    json: bool,
    /// Show secrets in paths and command lines
    #[arg(long)]
    reveal: bool,
    #[command(flatten)]
    remote: RemoteArgs,
    #[command(flatten)]
    capture: CaptureArgs,
}

const EXAMPLES: &str = "\
Examples:
  sudo mcptrace diagnose --pid 4242                            watch it for 30 s, while you repeat the problem
  sudo mcptrace diagnose --pid 4242 --focus freeze --duration 3s   what is it stuck on?
  sudo mcptrace diagnose -o why.jsonl -- node server.js        a command, from its start
  mcptrace diagnose why.jsonl --json                           the same answer, later
  mcptrace diagnose --host me@build7 --pid 4242                on another host, through ssh

With -- COMMAND the answer goes to standard error, and the exit status is the command's (125: the tracer failed).";

pub fn run(args: Args) -> Result<ExitCode> {
    let masker = Masker { reveal: args.reveal };
    if let Some(path) = &args.evidence {
        show(&diagnose(&mut Input::open(path)?, &args.query, masker)?, args.json)?;
        return Ok(ExitCode::SUCCESS);
    }
    let plan = Plan {
        target: &args.target,
        all: false,
        capture: &args.capture,
        remote: &args.remote,
        duration: args.duration.or(args.target.command.is_empty().then_some(DEFAULT_DURATION)),
        slow: Some(args.query.slow().unwrap_or(DEFAULT_SLOW)),
        dns: !args.query.no_dns,
    };
    plan.status(watch(&plan, &args, masker))
}

/// The diagnosis reads the evidence as it is written, so it is the one that the file will give.
fn watch(plan: &Plan, args: &Args, masker: Masker) -> Result<ExitCode> {
    let output = OutputArgs {
        output: args.output.clone(),
        force: args.force,
        json: args.json,
        ..OutputArgs::default()
    };
    plan.check(&output)?;
    let name =
        args.output.as_ref().map_or("capture".into(), |path| path.to_string_lossy().into_owned());
    let (query, mut reading) = (args.query.clone(), None);
    let traced = plan.trace(|| {
        let mut destination = Destination::open(&output, Screen::Stdout)?;
        let (reader, writer) = io::pipe()?;
        destination.divert(writer);
        reading = Some(std::thread::spawn(move || {
            diagnose(&mut Input::new(&name, reader)?, &query, masker)
        }));
        match plan.duration.filter(|duration| !duration.is_zero()) {
            _ if plan.launches() => {}
            Some(time) => super::say(format_args!(
                "watching for {}; repeat the problem now. Ctrl-C stops sooner",
                output::text::duration(time)
            )),
            None => super::say("watching; repeat the problem now. Ctrl-C stops"),
        }
        Ok(destination)
    })?;
    let result =
        reading.and_then(|thread| thread.join().ok()).ok_or(anyhow!("the diagnosis failed"))??;
    if plan.launches() {
        // Standard error may be the very pipe that nobody reads, or closed.
        let _ = output::diagnosis::write(&result, &mut io::stderr().lock());
        print::warnings(&result.context);
    } else {
        show(&result, args.json)?;
    }
    traced.command.status()
}

fn show(result: &Envelope<Diagnosis>, json: bool) -> Result<()> {
    print::result(result, json, |out| output::diagnosis::write(result, out))
}
