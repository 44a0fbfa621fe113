//! Where the records of `live` and `dump` go: an evidence file, and the transcript or JSON on a standard stream.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::time::Duration;

use anstream::{AutoStream, ColorChoice};

use super::rotation::Rotation;
use super::spool::Spool;
use super::store::EvidenceFile;
use crate::evidence::{
    Count, Entry, Gap, GapReason, Header, Process, Record, Sink, Summary, Tally, Time, Writer, file,
};
use crate::interrupts::Interrupts;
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

impl Screen {
    fn stream(self) -> Box<dyn Write + Send> {
        match self {
            Self::Stdout => Box::new(io::stdout()),
            Self::Stderr => Box::new(io::stderr()),
        }
    }
}

enum Stream {
    Direct(BufWriter<Box<dyn Write + Send>>),
    /// With how long a stalled reader is waited for at the end.
    Spooled(Spool, Duration),
}

impl Stream {
    fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Direct(writer) => writer,
            Self::Spooled(spool, _) => spool,
        }
    }
}

pub struct Destination {
    file: Option<EvidenceFile>,
    /// `None` when quiet, or once its reader has gone.
    screen: Option<Stream>,
    /// `None` where the screen gets JSON.
    transcript: Option<Transcript>,
    screen_closed: bool,
    /// Of the current file.
    writer: Writer,
    tally: Tally,
    seq: u64,
    /// The size at which a capture is ended, and the size so far.
    pub limit: Option<usize>,
    written: usize,
}

impl Destination {
    pub fn open(args: &OutputArgs, screen: Screen) -> anyhow::Result<Self> {
        Self::rotating(args, screen, None)
    }

    pub fn rotating(
        args: &OutputArgs,
        screen: Screen,
        rotation: Option<Rotation>,
    ) -> anyhow::Result<Self> {
        let file =
            args.output.as_ref().map(|path| EvidenceFile::create(path, args.force, rotation));
        let color = match screen {
            Screen::Stdout => AutoStream::choice(&io::stdout()),
            Screen::Stderr => AutoStream::choice(&io::stderr()),
        };
        let options = Options { color: color != ColorChoice::Never, reveal: args.reveal };
        let stream = || Stream::Direct(BufWriter::with_capacity(BUFFER, screen.stream()));
        Ok(Self {
            file: file.transpose()?,
            screen: (!args.quiet).then(stream),
            transcript: (!args.json).then(|| Transcript::new(options)),
            screen_closed: false,
            writer: Writer::default(),
            tally: Tally::default(),
            seq: 0,
            limit: None,
            written: 0,
        })
    }

    /// Lets the transcript fall behind, and lose lines, in place of the capture.
    pub fn spool(&mut self, screen: Screen) {
        // A pager may be read at leisure. A command's standard error may have no reader, and its exit must not wait.
        let patience = match screen {
            Screen::Stdout => Duration::MAX,
            Screen::Stderr => Duration::from_secs(2),
        };
        if self.transcript.is_some() && self.screen.is_some() {
            self.screen = Some(Stream::Spooled(Spool::new(screen.stream()), patience));
        }
    }

    /// Sends the records, as JSON, to `stream` in place of the screen.
    pub fn divert(&mut self, stream: impl Write + Send + 'static) {
        self.screen = Some(Stream::Direct(BufWriter::with_capacity(BUFFER, Box::new(stream))));
        self.transcript = None;
    }

    /// Flushes. False once more records would be of no use.
    pub fn keep_up(&mut self) -> io::Result<bool> {
        self.file.iter_mut().try_for_each(EvidenceFile::flush)?;
        self.flush_screen()?;
        Ok(!self.is_abandoned() && !self.is_full())
    }

    /// Whether nobody is left to get a record: the screen was a pipe that has closed, and there is no file.
    pub fn is_abandoned(&self) -> bool {
        self.screen_closed && self.file.is_none()
    }

    /// Seals the evidence. `counts` are those that only the source knows.
    pub fn finish(mut self, counts: &[(Count, u64)]) -> io::Result<Summary> {
        let mut interrupts = Interrupts::default();
        if let Some(Stream::Spooled(spool, _)) = &mut self.screen {
            spool.keep_the_rest();
            interrupts = Interrupts::watch()?;
        }
        if self.is_full() {
            self.limit = None;
            let detail = "the capture was ended because the evidence reached --max-output";
            self.put(Gap::new(GapReason::OutputLimit, detail).into())?;
        }
        let summary = self.tally.summary(counts);
        self.put(self.writer.seal(summary.clone()))?;
        self.file.iter_mut().try_for_each(EvidenceFile::close)?;
        self.flush_screen()?;
        if let Some(Stream::Spooled(spool, patience)) = self.screen.take() {
            self.screen_result(spool.close(patience, &interrupts))?;
        }
        Ok(summary)
    }

    fn is_full(&self) -> bool {
        self.limit.is_some_and(|limit| self.written >= limit)
    }

    fn flush_screen(&mut self) -> io::Result<()> {
        let result = self.screen.as_mut().map_or(Ok(()), |screen| screen.writer().flush());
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

    /// Counts a record, and writes it to the file and to a screen that gets JSON.
    fn store(&mut self, record: &Record) -> io::Result<()> {
        self.tally.add(record);
        if self.file.is_none() && self.transcript.is_some() {
            return Ok(());
        }
        let line = self.writer.encode(record);
        self.written += line.len();
        self.file.iter_mut().try_for_each(|file| file.write(line))?;
        let screen = self.screen.as_mut().filter(|_| self.transcript.is_none());
        let result = screen.map_or(Ok(()), |screen| screen.writer().write_all(line));
        self.screen_result(result)
    }
}

impl Sink for Destination {
    fn put(&mut self, mut record: Record) -> io::Result<()> {
        if self.is_full() {
            return Ok(());
        }
        if let (Record::Header(header), Some(file)) = (&mut record, &mut self.file) {
            file.number(header);
        }
        self.store(&record)?;
        let entry = Entry { seq: self.seq, record };
        self.seq += 1;
        let Some((screen, transcript)) = self.screen.as_mut().zip(self.transcript.as_mut()) else {
            return Ok(());
        };
        let result = transcript.record(&entry, screen.writer());
        self.screen_result(result)
    }
}

#[cfg(live)]
impl crate::live::Output for Destination {
    fn tick(&mut self, now: Time) -> io::Result<bool> {
        if let (Some(screen), Some(transcript)) = (&mut self.screen, &mut self.transcript) {
            let result = transcript.tick(now, screen.writer());
            self.screen_result(result)?;
        }
        self.keep_up()
    }

    fn should_rotate(&self, reply: bool) -> bool {
        self.file.as_ref().is_some_and(|file| file.is_due(reply))
    }

    /// The transcript runs on, and shows none of this.
    fn rotate(&mut self, time: Time, present: Vec<Process>) -> io::Result<()> {
        let summary =
            Summary { time: Some(time), continued: Some(true), ..self.tally.summary(&[]) };
        self.store(&self.writer.seal(summary))?;
        let Some(header) = self.file.as_mut().map(EvidenceFile::rotate).transpose()?.flatten()
        else {
            return Ok(());
        };
        (self.writer, self.tally) = Default::default();
        self.store(&Header { time: Some(time), ..header }.into())?;
        present.into_iter().try_for_each(|process| self.store(&process.into()))?;
        self.file.iter_mut().for_each(EvidenceFile::measure_from_here);
        Ok(())
    }
}
