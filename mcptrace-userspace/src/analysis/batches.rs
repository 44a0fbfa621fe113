//! Records in batches, so that one thread can parse a file while another analyses it.

use std::collections::VecDeque;
use std::io::BufRead;
use std::ops::Range;
use std::sync::mpsc;
use std::{iter, thread};

use crate::evidence::{Coverage, Entry, Integrity, ReadError, Reader};

/// The text that a file's batch holds, give or take its last record.
const FILE_BATCH: usize = 256 << 10;

pub type Batches = Box<dyn Iterator<Item = Batch> + Send>;

#[derive(Default)]
pub struct Batch {
    /// Each with its place in `text`.
    pub entries: VecDeque<(Result<Entry, ReadError>, Range<usize>)>,
    pub text: Vec<u8>,
    /// In the last batch.
    pub verdict: Option<Verdict>,
}

/// What a reader makes of its whole file.
pub struct Verdict {
    pub integrity: Integrity,
    pub coverage: Coverage,
    pub warnings: Vec<String>,
}

impl Verdict {
    pub fn of(reader: &Reader<impl BufRead>) -> Self {
        Self {
            integrity: reader.integrity(),
            coverage: reader.coverage(),
            warnings: reader.warnings(),
        }
    }
}

/// One record at a time, because the next may be long in coming.
pub fn of_stream(reader: Reader<impl BufRead + Send + 'static>) -> Batches {
    Box::new(read(reader, 1))
}

/// One batch ahead of the caller, on a thread that starts when the first is asked for.
pub fn of_file(reader: Reader<impl BufRead + Send + 'static>) -> Batches {
    let start = || {
        let (sender, receiver) = mpsc::sync_channel(0);
        thread::spawn(move || {
            read(reader, FILE_BATCH).try_for_each(|batch| sender.send(batch).ok())
        });
        receiver
    };
    Box::new(iter::once_with(start).flatten())
}

fn read(mut reader: Reader<impl BufRead>, size: usize) -> impl Iterator<Item = Batch> {
    let mut has_ended = false;
    iter::from_fn(move || {
        let mut batch = (!has_ended).then(Batch::default)?;
        while batch.text.len() < size && !has_ended {
            let entry = reader.next();
            has_ended = !matches!(entry, Some(Ok(_)));
            let start = batch.text.len();
            if !has_ended {
                batch.text.extend_from_slice(reader.text());
            }
            batch.entries.extend(entry.map(|entry| (entry, start..batch.text.len())));
        }
        batch.verdict = has_ended.then(|| Verdict::of(&reader));
        Some(batch)
    })
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;
    use crate::evidence::{Gap, Header, Source, Tally, Targets, Writer};

    #[test]
    fn a_file_and_a_stream_give_every_line_in_order_and_then_the_verdict() {
        let mut writer = Writer::default();
        let header = Header::new(Source::Live, Targets::default());
        let mut file = writer.encode(&header.into()).to_vec();
        for length in (0..1500).chain([2 * FILE_BATCH, 1]) {
            file.extend(writer.encode(&Gap::new("ring_full", "x".repeat(length)).into()));
        }
        let summary = writer.seal(Tally::default().summary(&[]));
        file.extend(writer.encode(&summary));

        let reader = || Reader::new(Cursor::new(file.clone())).unwrap();
        for batches in [of_file(reader()), of_stream(reader())] {
            let (mut lines, mut integrity) = (Vec::new(), None);
            for batch in batches {
                for (entry, place) in batch.entries {
                    assert_eq!(entry.unwrap().seq, lines.len() as u64);
                    lines.push([&batch.text[place], b"\n"].concat());
                }
                integrity = batch.verdict.map(|verdict| verdict.integrity);
            }
            assert!(lines.concat() == file);
            assert_eq!(integrity, Some(Integrity::Verified));
        }
    }
}
