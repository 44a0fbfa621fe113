//! Where the records of `live` and `dump` go: an evidence file, and the transcript or JSON on a standard stream.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use anstream::{AutoStream, ColorChoice};

use crate::evidence::{Entry, Gap, Record, Sink, Summary, Tally, Writer, file};
use crate::output::transcript::{Options, Transcript};

const BUFFER: usize = 256 << 10;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct OutputArgs {
    /// Write evidence to this file (mode 0600; it holds secrets as they were)
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Replace output files that exist
    #[arg(long)]
    pub force: bool,
    /// Print evidence records, unmasked, in place of the transcript
    #[arg(long)]
    pub json: bool,
    /// Print no transcript
    #[arg(short, long, conflicts_with = "json")]
    pub quiet: bool,
    /// Show secrets in the transcript
    #[arg(long)]
    pub reveal: bool,
}

impl OutputArgs {
    /// Fails if the evidence file could not be written, before any work is done.
    pub fn check(&self) -> anyhow::Result<()> {
        self.output.as_deref().map_or(Ok(()), |path| file::check_free(path, self.force))
    }
}

/// The standard stream that shows the records.
#[derive(Clone, Copy)]
pub enum Screen {
    Stdout,
    Stderr,
}

pub struct Destination {
    file: Option<(PathBuf, BufWriter<File>)>,
    /// `None` when quiet, or once its reader has gone.
    screen: Option<BufWriter<Box<dyn Write + Send>>>,
    /// `None` where the screen gets JSON.
    transcript: Option<Transcript>,
    screen_closed: bool,
    writer: Writer,
    tally: Tally,
    seq: u64,
    /// The size at which a capture is ended, and the size so far.
    pub limit: Option<usize>,
    written: usize,
}

impl Destination {
    pub fn open(args: &OutputArgs, screen: Screen) -> anyhow::Result<Self> {
        let file = match &args.output {
            Some(path) => Some((
                path.clone(),
                BufWriter::with_capacity(BUFFER, file::create(path, args.force)?),
            )),
            None => None,
        };
        let (color, stream): (_, Box<dyn Write + Send>) = match screen {
            Screen::Stdout => (AutoStream::choice(&io::stdout()), Box::new(io::stdout())),
            Screen::Stderr => (AutoStream::choice(&io::stderr()), Box::new(io::stderr())),
        };
        let options = Options { color: color != ColorChoice::Never, reveal: args.reveal };
        Ok(Self {
            file,
            screen: (!args.quiet).then(|| BufWriter::with_capacity(BUFFER, stream)),
            transcript: (!args.json).then(|| Transcript::new(options)),
            screen_closed: false,
            writer: Writer::default(),
            tally: Tally::default(),
            seq: 0,
            limit: None,
            written: 0,
        })
    }

    /// Sends the records, as JSON, to `stream` in place of the screen.
    pub fn divert(&mut self, stream: impl Write + Send + 'static) {
        self.screen = Some(BufWriter::with_capacity(BUFFER, Box::new(stream)));
        self.transcript = None;
    }

    /// Flushes. False once more records would be of no use.
    pub fn keep_up(&mut self) -> io::Result<bool> {
        self.flush()?;
        Ok(!self.is_abandoned() && !self.is_full())
    }

    /// Whether nobody is left to get a record: the screen was a pipe that has closed, and there is no file.
    pub fn is_abandoned(&self) -> bool {
        self.screen_closed && self.file.is_none()
    }

    /// Seals the evidence. `counts` are those that only the source knows.
    pub fn finish(mut self, counts: &[(&str, u64)]) -> io::Result<Summary> {
        if self.is_full() {
            self.limit = None;
            self.put(
                Gap::new(
                    "output_limit",
                    "the capture was ended because the evidence reached --max-output",
                )
                .into(),
            )?;
        }
        let summary = self.tally.summary(counts);
        self.put(self.writer.seal(summary.clone()))?;
        self.flush()?;
        Ok(summary)
    }

    fn is_full(&self) -> bool {
        self.limit.is_some_and(|limit| self.written >= limit)
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Some((path, file)) = &mut self.file {
            file.flush().map_err(|error| file_error(path, error))?;
        }
        let result = self.screen.as_mut().map_or(Ok(()), Write::flush);
        self.screen_result(result)
    }

    /// A closed pipe or a terminal that hung up ends the screen quietly, and lets the file finish.
    fn screen_result(&mut self, result: io::Result<()>) -> io::Result<()> {
        match result {
            Err(error) if error.kind() == ErrorKind::BrokenPipe || self.file.is_some() => {
                if error.kind() != ErrorKind::BrokenPipe {
                    super::say(format_args!(
                        "cannot print any more: {error}; the evidence file goes on"
                    ));
                }
                self.screen = None;
                self.screen_closed = true;
                Ok(())
            }
            other => other,
        }
    }
}

fn file_error(path: &std::path::Path, error: io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("cannot write {}: {error}; what it holds still reads", path.display()),
    )
}

impl Sink for Destination {
    fn put(&mut self, record: Record) -> io::Result<()> {
        if self.is_full() {
            return Ok(());
        }
        self.tally.add(&record);
        let entry = Entry { seq: self.seq, record };
        self.seq += 1;
        let encoded = self.file.is_some() || self.transcript.is_none();
        let line = if encoded { self.writer.encode(&entry.record) } else { &[] };
        self.written += line.len();
        if let Some((path, file)) = &mut self.file {
            file.write_all(line).map_err(|error| file_error(path, error))?;
        }
        let result = match (&mut self.screen, &mut self.transcript) {
            (Some(screen), Some(transcript)) => transcript.record(&entry, screen),
            (Some(screen), None) => screen.write_all(line),
            (None, _) => Ok(()),
        };
        self.screen_result(result)
    }
}

#[cfg(live)]
impl crate::live::Output for Destination {
    fn tick(&mut self, now: crate::evidence::Time) -> io::Result<bool> {
        if let (Some(screen), Some(transcript)) = (&mut self.screen, &mut self.transcript) {
            let result = transcript.tick(now, screen);
            self.screen_result(result)?;
        }
        self.keep_up()
    }
}
