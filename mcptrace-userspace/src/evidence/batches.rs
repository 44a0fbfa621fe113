//! Parses records in batches, which several threads can share out: parsing is most of the cost of any analysis.

use std::io::BufRead;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use super::lines::{Line, Lines, member, number};
use super::message_line::MessageLines;
use super::{Entry, ReadError, Record};
use crate::protocol::{Id, json};

/// The longest record. A message of the default limit can grow by half in Base64 and double in escapes.
pub const MAX_RECORD: usize = 1 << 30;
/// The text that a thread takes at once, give or take its last record.
const SHARE: usize = 256 << 10;
/// More would only wait for the one thread that analyses.
const MAX_THREADS: usize = 3;
/// Enough that the analysis seldom waits for a parser that is waiting for a core.
const BATCHES_AHEAD: usize = 6;

#[allow(clippy::large_enum_variant, reason = "nearly all are entries")]
pub enum Parsed {
    Entry(Entry),
    /// Of a type from a later release.
    Unknown,
    Damaged,
}

#[derive(Default)]
pub struct Batch {
    pub text: Vec<u8>,
    pub records: Vec<(Line, Parsed)>,
    /// How many of the records have been handed out.
    pub taken: usize,
    /// Set in the last batch: how the input ended, after the records.
    pub end: Option<Result<(), ReadError>>,
    /// Leads back to the thread that parsed it.
    pub parser: Option<Sender<Vec<(Line, Parsed)>>>,
}

impl Batch {
    /// Takes the next record out.
    #[inline]
    pub fn take(&mut self) -> Option<(Line, Parsed)> {
        let (line, parsed) = self.records.get_mut(self.taken)?;
        self.taken += 1;
        Some((line.clone(), std::mem::replace(parsed, Parsed::Unknown)))
    }

    /// Has the thread that parsed the records free them, as two threads that use one heap wait for its lock. Very
    /// large records are freed at once. Gives how the input ended, if it did.
    pub fn finish(self) -> Option<Result<(), ReadError>> {
        if let Some(parser) = self.parser.filter(|_| self.text.len() < 2 * SHARE) {
            // If that thread has ended, they are freed here.
            let _ = parser.send(self.records);
        }
        self.end
    }
}

/// Records that have been read, and are still to be parsed.
struct Unparsed(Batch, Vec<Line>);

impl Unparsed {
    fn read(input: &mut Lines<impl BufRead>, size: usize) -> Self {
        let text = Vec::with_capacity(size + size / 8);
        let (mut batch, mut lines) = (Batch { text, ..Batch::default() }, Vec::new());
        while batch.text.len() < size && batch.end.is_none() {
            match input.read(&mut batch.text, MAX_RECORD) {
                Ok(Some(line)) => lines.push(line),
                end => batch.end = Some(end.map(drop)),
            }
        }
        Self(batch, lines)
    }

    fn parse(self) -> Batch {
        let Self(mut batch, lines) = self;
        // Checking all the text at once is quicker than checking each line.
        let (checked, mut messages) = (str::from_utf8(&batch.text).ok(), MessageLines::default());
        let parsed = |line: Line| {
            let message = checked.and_then(|text| messages.parse(text.get(line.place.clone())?));
            let parsed =
                message.map_or_else(|| parse(&batch.text[line.place.clone()]), Parsed::Entry);
            (line, parsed)
        };
        batch.records = lines.into_iter().map(parsed).collect();
        batch
    }
}

/// One record, because the next may be long in coming.
pub fn read_one(input: &mut Lines<impl BufRead>) -> Batch {
    Unparsed::read(input, 1).parse()
}

/// The batches of the rest of a file, in order. Each is promised before it is read, which bounds those in memory.
pub fn read_ahead(input: Lines<impl BufRead + Send + 'static>) -> Receiver<Receiver<Batch>> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let (promises, promised) = mpsc::sync_channel(BATCHES_AHEAD);
    let shared = Arc::new(Mutex::new(Some(input)));
    for _ in 0..threads {
        let (shared, promises) = (shared.clone(), promises.clone());
        let (parser, used) = mpsc::channel();
        let work = move || {
            let mut turn = shared.lock().ok()?;
            let (input, (deliver, promise)) = (turn.as_mut()?, mpsc::sync_channel(1));
            promises.send(promise).ok()?;
            let unparsed = Unparsed::read(input, SHARE);
            turn.take_if(|_| unparsed.0.end.is_some());
            drop(turn);
            used.try_iter().for_each(drop);
            deliver.send(Batch { parser: Some(parser.clone()), ..unparsed.parse() }).ok()
        };
        thread::spawn(move || while work().is_some() {});
    }
    promised
}

pub fn parse(text: &[u8]) -> Parsed {
    let known = member(text, "type").and_then(json::string).zip(number(text, "seq"));
    // Checking the text once spares the parser a check of each string.
    let Some(((tag, seq), text)) = known.zip(str::from_utf8(text).ok()) else {
        return Parsed::Damaged;
    };
    let mut record = match Record::parse(&tag, text) {
        Some(Ok(record)) => record,
        Some(Err(_)) => return Parsed::Damaged,
        None => return Parsed::Unknown,
    };
    // jq rounds long numbers, but cannot touch the token inside `raw`.
    if let Record::Message(message) = &mut record
        && message.id.as_ref().is_some_and(may_be_rounded)
    {
        let exact = json::get(message.bytes(), &["id"]).and_then(Id::from_token);
        message.id = exact.or(message.id.take());
    }
    Parsed::Entry(Entry { seq, record })
}

fn may_be_rounded(id: &Id) -> bool {
    !id.is_string() && (id.token().len() > 15 || id.token().contains(['.', 'e']))
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;
    use crate::evidence::reader::Integrity;
    use crate::evidence::{Gap, Header, Reader, Source, Tally, Targets, Writer};

    #[test]
    fn reading_ahead_gives_every_line_in_order_and_the_same_verdict() {
        let mut writer = Writer::default();
        let header = Header::new(Source::Live, Targets::default());
        let mut file = writer.encode(&header.into()).to_vec();
        for length in (0..2500).chain([2 * SHARE, 1]) {
            file.extend(writer.encode(
                &Gap::new(crate::evidence::GapReason::RingFull, "x".repeat(length)).into(),
            ));
        }
        let summary = writer.seal(Tally::default().summary(&[]));
        file.extend(writer.encode(&summary));

        for ahead in [false, true] {
            let mut reader = Reader::new(Cursor::new(file.clone())).unwrap();
            let mut lines = Vec::new();
            if ahead {
                reader.read_ahead();
            }
            while let Some(entry) = reader.next() {
                assert_eq!(entry.unwrap().seq, lines.len() as u64);
                lines.push([reader.text(), b"\n"].concat());
            }
            assert!(lines.concat() == file);
            assert_eq!(reader.integrity(), Integrity::Verified);
        }
    }
}
