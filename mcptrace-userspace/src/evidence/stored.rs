//! One file of evidence under its name, which need not stay open while it waits for its turn.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, ensure};

use super::compression::{Bytes, decompress};
use super::follow::Growing;
use super::{Coverage, Entry, Header, Integrity, ReadError, Reader, Record};

/// A plain file smaller than this is parsed sooner than threads could be started for it.
const READ_AHEAD_FROM: u64 = 256 << 10;

/// Yields the records of one file, the header included.
pub struct Stored {
    name: Arc<str>,
    header: Option<Header>,
    state: State,
    /// Whether other threads are to parse it. They start when the first record is asked for.
    reads_ahead: bool,
}

enum State {
    Closed(PathBuf),
    Open(Box<Reader<Bytes>>),
    /// Records that were never written down.
    InMemory(std::iter::Enumerate<std::vec::IntoIter<Record>>, Coverage),
    Read(Verdict),
}

/// What a file turned out to be. It is final once the last record has been read.
#[derive(Clone)]
pub struct Verdict {
    pub integrity: Integrity,
    pub coverage: Coverage,
    /// What a person should be told about the file, each to follow its name.
    pub warnings: Vec<String>,
    /// Whether its last record is a summary that says that the capture goes on in another file.
    pub is_continued: bool,
}

impl Stored {
    /// Reads a stream as it comes. The error for what is not evidence has a `ReadError` as its source.
    pub fn stream(name: &str, source: impl Read + Send + 'static) -> anyhow::Result<Self> {
        Ok(Self::start(name, source)?.0)
    }

    /// As [`Self::stream`], and quicker for a regular file.
    pub fn file(name: &str, file: File) -> anyhow::Result<Self> {
        let size = file.metadata().ok().filter(|about| about.is_file()).map(|about| about.len());
        let (stored, is_compressed) = Self::start(name, file)?;
        let reads_ahead = size.is_some_and(|size| size >= READ_AHEAD_FROM || is_compressed);
        Ok(Self { reads_ahead, ..stored })
    }

    /// Reads a file that may still grow, up to its summary.
    pub fn growing(name: &str, mut file: File) -> anyhow::Result<Self> {
        if !file.metadata().is_ok_and(|about| about.is_file()) {
            return Self::stream(name, file);
        }
        let look = file.try_clone().and_then(decompress).and_then(|(_, is_compressed)| {
            file.rewind()?;
            Ok(is_compressed)
        });
        match look.with_context(|| cannot_read(name))? {
            true => Self::file(name, file),
            false => Self::stream(name, Growing::new(file)),
        }
    }

    /// Takes records as they are, from a header to a summary.
    pub fn in_memory(name: &str, records: Vec<Record>) -> Self {
        let (mut header, mut coverage) = (None, Coverage::default());
        for record in &records {
            match record {
                Record::Header(first) if header.is_none() => header = Some(first.clone()),
                Record::Gap(gap) => coverage.add(gap.reason.clone()),
                Record::Summary(summary) => coverage.merge(&summary.coverage),
                _ => {}
            }
        }
        let state = State::InMemory(records.into_iter().enumerate(), coverage);
        Self { name: name.into(), header, state, reads_ahead: false }
    }

    fn start(name: &str, source: impl Read + Send + 'static) -> anyhow::Result<(Self, bool)> {
        let (bytes, is_compressed) = decompress(source).with_context(|| cannot_read(name))?;
        let reader = Reader::new(bytes).map_err(|error| match error {
            // It may be a compressed image, which the caller has better advice for.
            ReadError::Io(_) | ReadError::Empty if is_compressed => ReadError::NotEvidence,
            error => error,
        });
        let reader = reader.with_context(|| cannot_read(name))?;
        let (header, state) = (reader.header().cloned(), State::Open(reader.into()));
        Ok((Self { name: name.into(), header, state, reads_ahead: false }, is_compressed))
    }

    /// Closes a regular file of which no record has been taken. It is opened again when one is asked for.
    pub fn close_until_read(&mut self, path: &Path) {
        self.state = State::Closed(path.into());
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// `None` where a filter removed it.
    pub fn header(&self) -> Option<&Header> {
        self.header.as_ref()
    }

    /// The JSON of the record last yielded, on one line. It is empty for records that were never written down.
    pub fn text(&self) -> &[u8] {
        match &self.state {
            State::Open(reader) => reader.text(),
            _ => &[],
        }
    }

    /// `None` for a file that has not been reached.
    pub fn verdict(&self) -> Option<Verdict> {
        match &self.state {
            State::Closed(_) => None,
            State::Open(reader) => Some(Verdict {
                integrity: reader.integrity(),
                coverage: reader.coverage(),
                warnings: reader.warnings(),
                is_continued: reader.is_continued(),
            }),
            State::InMemory(_, coverage) => Some(Verdict {
                integrity: Integrity::Verified,
                coverage: coverage.clone(),
                warnings: Vec::new(),
                is_continued: false,
            }),
            State::Read(verdict) => Some(verdict.clone()),
        }
    }

    #[cold]
    fn reopen(&mut self, path: &Path) -> anyhow::Result<()> {
        let again = Self::file(&self.name, open(path)?)?;
        ensure!(
            again.header == self.header,
            "{}: it was replaced while other files were read; try again",
            cannot_read(&self.name)
        );
        *self = again;
        Ok(())
    }
}

impl Iterator for Stored {
    type Item = anyhow::Result<Entry>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if let State::Closed(path) = &self.state
            && let Err(error) = self.reopen(&path.clone())
        {
            return Some(Err(error));
        }
        match &mut self.state {
            State::Open(reader) => {
                if std::mem::take(&mut self.reads_ahead) {
                    reader.read_ahead();
                }
                if let Some(entry) = reader.next() {
                    return Some(entry.with_context(|| cannot_read(&self.name)));
                }
                self.state = State::Read(self.verdict()?);
                None
            }
            State::InMemory(records, _) => {
                records.next().map(|(seq, record)| Ok(Entry { seq: seq as u64, record }))
            }
            State::Closed(_) | State::Read(_) => None,
        }
    }
}

pub fn open(path: &Path) -> anyhow::Result<File> {
    File::open(path).with_context(|| cannot_read(&path.to_string_lossy()))
}

pub fn cannot_read(name: &str) -> String {
    format!("cannot read {}", spoken(name))
}

/// An input's name in a sentence.
pub fn spoken(name: &str) -> &str {
    if name == "-" { "standard input" } else { name }
}
