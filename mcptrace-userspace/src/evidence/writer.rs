//! Turns records into numbered lines, and seals them.

use std::collections::BTreeMap;

use serde::Serialize;
use sha2::{Digest as _, Sha256};

use super::{Count, Coverage, Digest, Record, Summary, Time, message_writer};

/// What the summary says of the records before it.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    messages: u64,
    sessions: std::collections::HashSet<super::SessionId>,
    noise: u64,
    fragments: u64,
    reconstructions: u64,
    items: u64,
    turns: u64,
    gaps: u64,
    lost_bytes: u64,
    coverage: Coverage,
}

impl Tally {
    pub fn add(&mut self, record: &Record) {
        match record {
            Record::Message(_) => self.messages += 1,
            Record::Session(session) => drop(self.sessions.insert(session.session.clone())),
            Record::Noise(_) => self.noise += 1,
            Record::Fragment(fragment) => {
                self.fragments += 1;
                self.reconstructions += u64::from(fragment.reconstruction.is_some());
            }
            Record::Item(_) => self.items += 1,
            Record::Turn(_) => self.turns += 1,
            Record::Gap(gap) => {
                self.gaps += 1;
                self.lost_bytes = self.lost_bytes.saturating_add(gap.bytes.unwrap_or(0));
                self.coverage.add(gap.reason.clone());
            }
            _ => {}
        }
    }

    /// A summary with no hash. `extra` holds the counts that only the source knows.
    pub fn summary(&self, extra: &[(Count, u64)]) -> Summary {
        let own = [
            (Count::Messages, self.messages),
            (Count::Sessions, self.sessions.len() as u64),
            (Count::Noise, self.noise),
            (Count::Fragments, self.fragments),
            (Count::Reconstructions, self.reconstructions),
            (Count::Gaps, self.gaps),
            (Count::LostBytes, self.lost_bytes),
        ];
        let conversation = [(Count::Items, self.items), (Count::Turns, self.turns)];
        let conversation = conversation.iter().filter(|(_, count)| *count > 0);
        let counts: BTreeMap<_, _> = own.iter().chain(conversation).chain(extra).cloned().collect();
        Summary {
            time: Some(Time::now()),
            counts,
            coverage: self.coverage.clone(),
            ..Summary::default()
        }
    }
}

/// Encodes one evidence file. The caller stores the lines, so that one encoding can go to several places.
#[derive(Default)]
pub struct Writer {
    seq: u64,
    hash: Sha256,
    line: Vec<u8>,
}

impl Writer {
    /// The next line, with its newline.
    pub fn encode(&mut self, record: &Record) -> &[u8] {
        #[derive(Serialize)]
        struct Line<'a> {
            r#type: &'static str,
            seq: u64,
            #[serde(flatten)]
            record: &'a Record,
        }
        self.line.clear();
        let (line, seq) = (&mut self.line, self.seq);
        if !matches!(record, Record::Message(message) if message_writer::write(line, seq, message))
        {
            serde_json::to_writer(line, &Line { r#type: record.tag(), seq, record })
                .expect("records have string keys, and a Vec takes every write");
        }
        self.line.push(b'\n');
        self.hash.update(&self.line);
        self.seq += 1;
        &self.line
    }

    /// The number that the next line gets.
    pub fn next_seq(&self) -> u64 {
        self.seq
    }

    /// Gives the next number to a record that is left out of the file.
    pub fn skip(&mut self) -> u64 {
        self.seq += 1;
        self.seq - 1
    }

    /// Gives a summary the hash of the lines so far. It must be the next and last record.
    pub fn seal(&self, summary: Summary) -> Record {
        Summary { sha256: Digest(self.hash.clone().finalize().into()), ..summary }.into()
    }
}
