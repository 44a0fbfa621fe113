//! One file of evidence under its name, which need not stay open while it waits for its turn.

use std::fs::File;
use std::io::{BufReader, Cursor, ErrorKind, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::compression::{BUFFER, Bytes, decompress};
use super::follow::{Growing, WhileLocked};
use super::place::{Backing, Opening, Place, Positioned, Window};
use super::{Coverage, Digest, Entry, GapReason, Header, Integrity, ReadError, Reader, Record};

/// A plain file smaller than this is parsed sooner than threads could be started for it.
const READ_AHEAD_FROM: u64 = 256 << 10;

/// Evidence that cannot be read twice is kept in memory up to this size, and then in a file that has no name.
const MAX_KEPT: usize = 16 << 20;

/// Yields the records of one file, the header included.
pub struct Stored {
    name: Arc<str>,
    header: Option<Header>,
    state: State,
    /// Set for a regular file that is not compressed, until it has been read.
    backing: Option<Backing>,
    /// In place of that, for a regular file that is compressed.
    packed: Option<Backing>,
    /// Whether other threads are to parse it. They start when the first record is asked for.
    reads_ahead: bool,
    /// Set where a copy is read in place of the file: what the file itself turned out to be.
    original: Option<Original>,
}

struct Original {
    verdict: Verdict,
    /// What stopped its reading, which follows the records that came before.
    error: Option<anyhow::Error>,
}

enum State {
    Closed(Opening),
    Open(Box<Reader<Bytes>>),
    /// Records that were never written down.
    InMemory(std::iter::Enumerate<std::vec::IntoIter<Record>>, Coverage),
    /// Some records of a file that was read before.
    Picked(Box<Window>, std::vec::IntoIter<Place>, Verdict),
    Read(Verdict),
}

/// What a file turned out to be. It is final once the last record has been read.
#[derive(Clone, Serialize, Deserialize)]
pub struct Verdict {
    pub integrity: Integrity,
    pub coverage: Coverage,
    /// What a person should be told about the file, each to follow its name.
    pub warnings: Vec<String>,
    /// Whether its last record is a summary that says that the capture goes on in another file.
    pub is_continued: bool,
}

impl Verdict {
    fn removed() -> Self {
        let mut coverage = Coverage::default();
        coverage.add(GapReason::MissingPart);
        let warnings = vec!["was removed before it could be read".into()];
        Self { integrity: Integrity::Unsealed, coverage, warnings, is_continued: false }
    }
}

impl Stored {
    /// Reads a stream as it comes. The error for what is not evidence has a `ReadError` as its source.
    pub fn stream(name: &str, source: impl Read + Send + 'static) -> anyhow::Result<Self> {
        Ok(Self::start(name, source)?.0)
    }

    /// As [`Self::stream`], and quicker for a regular file.
    pub fn file(name: &str, file: File) -> anyhow::Result<Self> {
        match file.metadata().is_ok_and(|about| about.is_file()) {
            true => Self::regular(name, file.into()),
            false => Self::stream(name, file),
        }
    }

    fn regular(name: &str, file: Arc<File>) -> anyhow::Result<Self> {
        let size = file.metadata().with_context(|| cannot_read(name))?.len();
        let (stored, is_compressed) = Self::start(name, Positioned::new(file.clone(), 0))?;
        let file = Some(Backing::Open(file));
        let (backing, packed) = if is_compressed { (None, file) } else { (file, None) };
        Ok(Self {
            reads_ahead: size >= READ_AHEAD_FROM || is_compressed,
            backing,
            packed,
            ..stored
        })
    }

    /// Reads a file that may still grow, up to its summary.
    pub fn growing(name: &str, file: File) -> anyhow::Result<Self> {
        if !file.metadata().is_ok_and(|about| about.is_file()) {
            return Self::stream(name, file);
        }
        let file = Arc::new(file);
        let start = || Positioned::new(file.clone(), 0);
        if decompress(start()).with_context(|| cannot_read(name))?.1 {
            return match super::file::is_being_written(&file) {
                true => Self::stream(name, WhileLocked(start())),
                false => Self::regular(name, file),
            };
        }
        let stored = Self::stream(name, Growing::new(start()))?;
        Ok(Self { backing: Some(Backing::Open(file)), ..stored })
    }

    /// The same file, to be read from its start. `None` for one that has no backing.
    pub fn again(&self) -> anyhow::Result<Option<Self>> {
        Ok(match &self.backing {
            Some(Backing::Open(file)) => Some(Self::regular(&self.name, file.clone())?),
            Some(Backing::Closed(open)) => Some(self.with_state(State::Closed(open.clone()))),
            None => None,
        })
    }

    /// A second reader of a file of which no record has been taken. What comes through a pipe is copied for that.
    pub fn duplicate(&mut self) -> anyhow::Result<Self> {
        if let State::InMemory(records, _) = &self.state {
            return Ok(Self::in_memory(&self.name, records.clone().map(|(_, it)| it).collect()));
        }
        if let Some(again) = self.again()? {
            return Ok(again);
        }
        if let Some(packed) = &self.packed {
            return Self::regular(
                &self.name,
                packed.open().with_context(|| cannot_read(&self.name))?,
            );
        }
        let name = self.name.clone();
        let no_room = || {
            format!("cannot keep a copy of {}; free some space in the cache folder", spoken(&name))
        };
        let (mut kept, mut file, mut error) = (Vec::new(), None, None);
        while let Some(entry) = self.next() {
            if let Err(failure) = entry {
                error = Some(failure);
                break;
            }
            kept.extend_from_slice(self.text());
            kept.push(b'\n');
            if kept.len() > MAX_KEPT {
                let file = match &mut file {
                    Some(file) => file,
                    None => file.insert(super::index::scratch_file().with_context(no_room)?),
                };
                file.write_all(&std::mem::take(&mut kept)).with_context(no_room)?;
            }
        }
        let original = self.verdict().map(|verdict| Original { verdict, error });
        let [first, second] = match file {
            Some(mut file) => {
                file.write_all(&kept).with_context(no_room)?;
                let file = Arc::new(file);
                [(); 2].map(|()| Self::stream(&name, Positioned::new(file.clone(), 0)))
            }
            None => {
                let kept = Arc::<[u8]>::from(kept);
                [(); 2].map(|()| Self::stream(&name, Cursor::new(kept.clone())))
            }
        };
        *self = Self { original, ..first? };
        second
    }

    /// The same file, of which only these records are read. `verdict` is what a whole reading found.
    pub fn picked(&self, window: Window, places: Vec<Place>, verdict: Verdict) -> Self {
        self.with_state(State::Picked(window.into(), places.into_iter(), verdict))
    }

    fn with_state(&self, state: State) -> Self {
        let (name, header, backing) =
            (self.name.clone(), self.header.clone(), self.backing.clone());
        Self { name, header, state, backing, reads_ahead: false, packed: None, original: None }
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
        Self::unbacked(name, header, state)
    }

    fn unbacked(name: &str, header: Option<Header>, state: State) -> Self {
        Self {
            name: name.into(),
            header,
            state,
            backing: None,
            reads_ahead: false,
            packed: None,
            original: None,
        }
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
        Ok((Self::unbacked(name, header, state), is_compressed))
    }

    /// Closes a regular file of which no record has been taken. It is opened again when one is asked for.
    pub fn close_until_read(&mut self, open: &Opening) {
        self.state = State::Closed(open.clone());
        for file in [&mut self.backing, &mut self.packed].into_iter().flatten() {
            *file = Backing::Closed(open.clone());
        }
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// `None` where a filter removed it.
    pub fn header(&self) -> Option<&Header> {
        self.header.as_ref()
    }

    /// See [`Reader::lend_message`].
    #[inline]
    pub fn lend_message(&mut self) -> Option<(&Entry, &[u8])> {
        if let State::Open(reader) = &mut self.state { reader.lend_message() } else { None }
    }

    /// The JSON of the record last yielded, on one line. It is empty for records that were never written down.
    pub fn text(&self) -> &[u8] {
        match &self.state {
            State::Open(reader) => reader.text(),
            State::Picked(window, ..) => window.text(),
            _ => &[],
        }
    }

    /// Of the file as it is stored. `None` for a pipe, and once the file has been read.
    pub fn sha256(&self) -> Option<Digest> {
        let file = self.on_disk()?.open().ok()?;
        let (mut bytes, mut hash) =
            (BufReader::with_capacity(BUFFER, Positioned::new(file, 0)), Sha256::new());
        std::io::copy(&mut bytes, &mut hash).ok()?;
        Some(Digest(hash.finalize().into()))
    }

    /// The file as it is stored, compressed or not. `None` for a pipe, and once the file has been read.
    pub fn on_disk(&self) -> Option<&Backing> {
        self.backing.as_ref().or(self.packed.as_ref())
    }

    /// Where its records can be read again, in any order.
    pub fn backing(&self) -> Option<&Backing> {
        self.backing.as_ref()
    }

    /// The bytes of the file that the record last yielded takes up.
    pub fn span(&self) -> Range<u64> {
        match &self.state {
            State::Open(reader) => reader.span(),
            _ => 0..0,
        }
    }

    /// See [`Reader::skip_known`].
    pub fn skip_known(&mut self, is_same: impl Fn(u64, &[u8]) -> bool) -> anyhow::Result<bool> {
        if let State::Closed(open) = &self.state {
            self.reopen(&open.clone())?;
        }
        let State::Open(reader) = &mut self.state else { return Ok(false) };
        reader.skip_known(is_same).with_context(|| cannot_read(&self.name))
    }

    /// `None` for a file that has not been reached.
    pub fn verdict(&self) -> Option<Verdict> {
        if let Some(original) = &self.original {
            return Some(original.verdict.clone());
        }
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
            State::Picked(_, _, verdict) | State::Read(verdict) => Some(verdict.clone()),
        }
    }

    #[cold]
    fn reopen(&mut self, open: &Opening) -> anyhow::Result<()> {
        let file = match open() {
            // A running capture removes its oldest files, also while they wait here.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                (self.state, self.backing, self.packed) =
                    (State::Read(Verdict::removed()), None, None);
                return Ok(());
            }
            file => file.with_context(|| cannot_read(&self.name))?,
        };
        let again = Self::file(&self.name, file)?;
        ensure!(
            again.header == self.header,
            "{}: it was replaced while other files were read; try again",
            cannot_read(&self.name)
        );
        *self = Self { backing: self.backing.take(), ..again };
        Ok(())
    }
}

impl Iterator for Stored {
    type Item = anyhow::Result<Entry>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if let State::Closed(open) = &self.state
            && let Err(error) = self.reopen(&open.clone())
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
                (self.state, self.backing, self.packed) =
                    (State::Read(self.verdict()?), None, None);
                self.original.as_mut()?.error.take().map(Err)
            }
            State::Picked(window, places, _) => match places.next() {
                Some(place) => Some(window.read(&place)),
                None => {
                    self.state = State::Read(self.verdict()?);
                    None
                }
            },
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
