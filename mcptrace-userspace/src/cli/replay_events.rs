//! `mcptrace replay-events`, for those who work on mcptrace itself.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

/// Run the events that a capture recorded under MCPTRACE_RECORD_EVENTS through the engine again, and print the evidence
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    /// The file of recorded events
    events: PathBuf,
}

#[cfg(not(live))]
pub fn run(_: Args) -> Result<ExitCode> {
    anyhow::bail!("replaying events needs the Linux build")
}

#[cfg(live)]
pub fn run(args: Args) -> Result<ExitCode> {
    use std::fs::File;
    use std::io::{BufReader, Write, stdout};

    use anyhow::Context;

    use crate::evidence::{Header, Record, Source, Tally, Targets, Writer};

    let mut records: Vec<Record> = Vec::new();
    let mut replay =
        || crate::live::replay_events(BufReader::new(File::open(&args.events)?), &mut records);
    let counts = replay().with_context(|| format!("cannot replay {}", args.events.display()))?;
    let header = Header {
        time: records.iter().find_map(Record::time),
        ..Header::new(Source::Live, Targets::default())
    };
    let (mut writer, mut tally, mut out) = (Writer::default(), Tally::default(), stdout().lock());
    let time = records.iter().filter_map(Record::time).max();
    for record in [header.into()].into_iter().chain(records) {
        tally.add(&record);
        out.write_all(writer.encode(&record))?;
    }
    let summary = writer.seal(crate::evidence::Summary { time, ..tally.summary(&counts) });
    out.write_all(writer.encode(&summary))?;
    Ok(ExitCode::SUCCESS)
}
