//! Reads evidence as people really keep it: cut short, filtered, saved on Windows, or pretty-printed by jq.

use std::io::{self, BufRead};
use std::ops::Range;
use std::sync::mpsc::Receiver;

use serde::{Deserialize, Serialize};

use super::batches::{self, Batch, Parsed};
use super::lines::{Line, Lines, member, number};
use super::{Coverage, Entry, FORMAT, GapReason, Header, Record};
use crate::protocol::json;

/// The longest first record, so that a memory image given by mistake is refused without being read.
const MAX_HEADER: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Cancelled(#[from] crate::cancel::Cancelled),
    #[error("it is empty")]
    Empty,
    #[error("it is UTF-16 text, as PowerShell's > writes; save it as UTF-8, or write it with -o")]
    Utf16,
    #[error("its lines end with a carriage return alone; convert them with tr '\\r' '\\n'")]
    BareReturns,
    #[error("it is one JSON array; turn it back into records with jq -c '.[]'")]
    Array,
    #[error(
        "it is not mcptrace evidence, as its first line is not a valid record; make evidence with \"mcptrace live -o\" or \"mcptrace dump -o\""
    )]
    NotEvidence,
    #[error(
        "it is evidence of format {0}, and this release reads up to format {FORMAT}; upgrade mcptrace"
    )]
    Newer(u64),
    #[error("line {0} is longer than any valid record; the file is damaged")]
    TooLong(u64),
}

/// Whether a file is as it was written. The hash shows change, not authorship.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Integrity {
    Verified,
    /// No summary, or a cut last line.
    Unsealed,
    /// Edited or filtered.
    Mismatch,
}

/// Yields the records of one file, the header included, and skips those of unknown types.
pub struct Reader<R> {
    supply: Supply<R>,
    batch: Batch,
    /// Where the latest record is in the batch's text.
    latest: Range<usize>,
    /// Where it is in the file.
    span: Range<u64>,
    header: Option<Header>,
    integrity: Integrity,
    /// Whether the last record was a summary that says that the capture goes on.
    is_continued: bool,
    coverage: Coverage,
    /// The number of the first line that could not be read, and how many could not.
    damaged: Option<(u64, u64)>,
}

enum Supply<R> {
    Here(Lines<R>),
    Ahead(Receiver<Receiver<Batch>>),
    Ended,
}

impl<R: BufRead> Reader<R> {
    /// Reads the first record, to refuse what is not evidence.
    pub fn new(mut input: R) -> Result<Self, ReadError> {
        if matches!(input.fill_buf()?, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..]) {
            return Err(ReadError::Utf16);
        }
        let (mut lines, mut text) = (Lines::new(input), Vec::new());
        let line = match lines.read(&mut text, MAX_HEADER) {
            Err(ReadError::TooLong(_)) => return Err(refusal(&text)),
            line => line?.ok_or(ReadError::Empty)?,
        };
        if let Some(format) = number(&text, "format").filter(|&format| format > FORMAT.into()) {
            return Err(ReadError::Newer(format));
        }
        let Parsed::Entry(first) = batches::parse(&text) else { return Err(refusal(&text)) };
        let header = match &first.record {
            Record::Header(header) => Some(header.clone()),
            _ => None,
        };
        Ok(Self {
            supply: Supply::Here(lines),
            batch: Batch { text, records: vec![(line, Parsed::Entry(first))], ..Batch::default() },
            latest: 0..0,
            span: 0..0,
            header,
            integrity: Integrity::Unsealed,
            is_continued: false,
            coverage: Coverage::default(),
            damaged: None,
        })
    }

    /// Has other threads read and parse the rest. They take many records at once, so this is not for a stream.
    pub fn read_ahead(&mut self)
    where
        R: Send + 'static,
    {
        self.supply = match std::mem::replace(&mut self.supply, Supply::Ended) {
            Supply::Here(lines) => Supply::Ahead(batches::read_ahead(lines)),
            other => other,
        };
    }

    /// `None` where a filter removed it.
    pub fn header(&self) -> Option<&Header> {
        self.header.as_ref()
    }

    /// The JSON of the record last yielded, with any fields that this release does not know.
    pub fn text(&self) -> &[u8] {
        &self.batch.text[self.latest.clone()]
    }

    /// The bytes of the file that the record last yielded takes up.
    pub fn span(&self) -> Range<u64> {
        self.span.clone()
    }

    /// Lends the next record and its text, which is quicker than yielding it. `None`, and nothing is passed over,
    /// unless it is a message that has been parsed already and that follows no summary.
    #[inline]
    pub fn lend_message(&mut self) -> Option<(&Entry, &[u8])> {
        let (line, parsed) = self.batch.records.get(self.batch.taken)?;
        let Parsed::Entry(entry @ Entry { record: Record::Message(_), .. }) = parsed else {
            return None;
        };
        if self.is_continued || self.integrity == Integrity::Verified {
            return None;
        }
        self.batch.taken += 1;
        (self.latest, self.span) = (line.place.clone(), line.span.clone());
        Some((entry, &self.batch.text[line.place.clone()]))
    }

    /// Passes over the next record, which was read before, and hashes it without parsing it. `is_same` is given the
    /// offset and the text of a line. False if the next record is a different one, or if there is none.
    pub fn skip_known(&mut self, is_same: impl Fn(u64, &[u8]) -> bool) -> Result<bool, ReadError> {
        if let Some((line, parsed)) = self.batch.take() {
            self.account(&line, &parsed);
            return Ok(is_same(line.span.start, &self.batch.text[line.place]));
        }
        loop {
            let (Supply::Here(lines), text) = (&mut self.supply, &mut self.batch.text) else {
                return Ok(false);
            };
            text.clear();
            crate::cancel::check()?;
            let Some(line) = lines.read(text, batches::MAX_RECORD)? else { return Ok(false) };
            let (is_same, tag) = (is_same(line.span.start, text), member(text, "type"));
            let tells_of_file = ["header", "gap", "summary"]
                .iter()
                .any(|name| json::is_string(tag.unwrap_or_default(), name));
            let parsed =
                if is_same && !tells_of_file { Parsed::Unknown } else { batches::parse(text) };
            self.account(&line, &parsed);
            if is_same || matches!(parsed, Parsed::Entry(_)) {
                return Ok(is_same);
            }
        }
    }

    /// Final once the last record has been read, as are [`Self::coverage`] and [`Self::warnings`].
    pub fn integrity(&self) -> Integrity {
        if self.header.is_none() { Integrity::Mismatch } else { self.integrity }
    }

    /// Whether the capture goes on in another file.
    pub fn is_continued(&self) -> bool {
        self.is_continued
    }

    pub fn coverage(&self) -> Coverage {
        let mut coverage = self.coverage.clone();
        match self.integrity() {
            Integrity::Verified => {}
            Integrity::Unsealed => coverage.add(GapReason::Unsealed),
            Integrity::Mismatch => coverage.add(GapReason::Mismatch),
        }
        if self.damaged.is_some() {
            coverage.add(GapReason::UnreadableRecords);
        }
        coverage
    }

    /// What a person should be told about the file, each to follow its name.
    pub fn warnings(&self) -> Vec<String> {
        let seal = match self.integrity() {
            Integrity::Verified => None,
            Integrity::Unsealed => Some(
                "is unsealed: it has no summary, so it was cut short or is still being written",
            ),
            Integrity::Mismatch => {
                Some("does not match its hash: it was edited, filtered or reformatted")
            }
        };
        let damage = self.damaged.map(|(line, count)| match count {
            1 => format!("has an unreadable record at line {line}"),
            _ => format!("has {count} unreadable records, the first at line {line}"),
        });
        seal.map(String::from).into_iter().chain(damage).collect()
    }

    /// Takes note of what a record says of its file.
    fn account(&mut self, line: &Line, parsed: &Parsed) {
        let is_next_file = std::mem::take(&mut self.is_continued)
            && matches!(parsed, Parsed::Entry(Entry { record: Record::Header(_), .. }));
        if self.integrity == Integrity::Verified {
            self.integrity = if is_next_file { Integrity::Unsealed } else { Integrity::Mismatch };
        }
        match parsed {
            Parsed::Entry(Entry { record: Record::Summary(summary), .. }) => {
                let same =
                    line.hash == Some(summary.sha256) && self.integrity != Integrity::Mismatch;
                self.is_continued = summary.continued == Some(true);
                self.integrity = if same { Integrity::Verified } else { Integrity::Mismatch };
                self.coverage.merge(&summary.coverage);
            }
            Parsed::Entry(Entry { record: Record::Gap(gap), .. }) => {
                self.coverage.add(gap.reason.clone())
            }
            Parsed::Damaged => self.damaged.get_or_insert((line.number, 0)).1 += 1,
            _ => {}
        }
    }
}

/// Why a file's first line is no record.
fn refusal(text: &[u8]) -> ReadError {
    match text {
        b"[" | [b'[', b'{', ..] => ReadError::Array,
        _ if number(text, "seq").is_some() && text.contains(&b'\r') => ReadError::BareReturns,
        _ => ReadError::NotEvidence,
    }
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = Result<Entry, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            while let Some((line, parsed)) = self.batch.take() {
                self.account(&line, &parsed);
                if let Parsed::Entry(entry) = parsed {
                    (self.latest, self.span) = (line.place, line.span);
                    return Some(Ok(entry));
                }
            }
            self.latest = 0..0;
            if let Some(end) = std::mem::take(&mut self.batch).finish() {
                self.supply = Supply::Ended;
                return end.err().map(Err);
            }
            if let Err(cancelled) = crate::cancel::check() {
                return Some(Err(cancelled.into()));
            }
            self.batch = match &mut self.supply {
                Supply::Here(lines) => batches::read_one(lines),
                Supply::Ahead(promised) => (promised.recv().and_then(|promise| promise.recv()))
                    .expect("the threads that parse end only after the last batch"),
                Supply::Ended => return None,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::evidence::{Gap, Message, Source, Tally, Targets, Writer};
    use crate::protocol::{Envelope, cases};

    fn sample() -> (Vec<Record>, String) {
        let message = |raw: &[u8]| Message::new(Envelope::parse(raw).unwrap(), raw.to_vec()).into();
        let mut records = vec![
            Header::new(Source::Live, Targets::default()).into(),
            message(br#"{"jsonrpc":"2.0","id":9007199254740993,"method":"tools/list"}"#),
            message(b"{\"jsonrpc\":\"2.0\",\"id\":1,\"result\":\"\xff\"}"),
        ];
        let mut writer = Writer::default();
        let mut text: Vec<u8> =
            records.iter().flat_map(|record| writer.encode(record).to_vec()).collect();
        records.push(writer.seal(Tally::default().summary(&[])));
        text.extend(writer.encode(&records[3]));
        (records, String::from_utf8(text).unwrap())
    }

    fn read(text: &str) -> (Vec<Record>, Integrity) {
        let mut reader = Reader::new(text.as_bytes()).unwrap();
        let records = reader.by_ref().map(|entry| entry.unwrap().record).collect();
        (records, reader.integrity())
    }

    #[test]
    fn line_endings_marks_and_blank_lines_change_nothing() {
        let (records, text) = sample();
        for saved in
            [text.clone(), text.replace('\n', "\r\n\r\n"), format!("\u{feff}{}", text.trim_end())]
        {
            assert_eq!(read(&saved), (records.clone(), Integrity::Verified));
        }
    }

    #[test]
    fn pretty_printed_and_rounded_records_read_the_same() {
        let (records, text) = sample();
        let text = text.replace(r#""id":9007199254740993"#, r#""id":9007199254740992"#);
        let pretty =
            |line| format!("{:#}\n", serde_json::from_str::<serde_json::Value>(line).unwrap());
        assert_eq!(
            read(&text.lines().map(pretty).collect::<String>()),
            (records, Integrity::Mismatch)
        );
    }

    #[test]
    fn cuts_and_edits_are_told_apart() {
        let (records, text) = sample();
        assert_eq!(read(&text[..text.len() - 20]), (records[..3].to_vec(), Integrity::Unsealed));
        assert_eq!(read(&text.replace("tools/list", "tools/call")).1, Integrity::Mismatch);
        assert_eq!(
            read(text.split_once('\n').unwrap().1),
            (records[1..].to_vec(), Integrity::Mismatch)
        );
        assert_eq!(
            read(&format!("{text}{{\"type\":\"later\",\"seq\":4}}\n")),
            (records, Integrity::Mismatch)
        );
    }

    #[test]
    fn a_gap_makes_the_coverage_partial() {
        let line = Writer::default().encode(&Gap::new(GapReason::RingFull, "").into()).to_vec();
        let mut reader = Reader::new(&line[..]).unwrap();
        assert_eq!(reader.by_ref().count(), 1);
        assert_eq!(reader.coverage().reasons, [GapReason::RingFull, GapReason::Mismatch]);
    }

    #[test]
    fn other_files_are_refused_by_name() {
        let refusal = |bytes: &[u8]| Reader::new(bytes).err().unwrap();
        assert!(matches!(refusal(b"\n"), ReadError::Empty));
        assert!(matches!(refusal(cases::REPLY), ReadError::NotEvidence));
        assert!(matches!(refusal(b"\xff\xfe{\0"), ReadError::Utf16));
        let bare = sample().1.replace('\n', "\r");
        assert!(matches!(refusal(bare.as_bytes()), ReadError::BareReturns));
        assert!(matches!(refusal(b"[\n  {\n"), ReadError::Array));
        assert!(matches!(refusal(br#"{"type":"header","seq":0,"format":2}"#), ReadError::Newer(2)));
    }

    proptest! {
        #![proptest_config(cases::seeded(500))]

        #[test]
        fn a_changed_byte_never_verifies(at in 0usize..500, byte in b'!'..=255) {
            let mut bytes = sample().1.into_bytes();
            prop_assume!(bytes[at] != byte);
            bytes[at] = byte;
            if let Ok(mut reader) = Reader::new(&bytes[..]) {
                reader.by_ref().for_each(drop);
                prop_assert_ne!(reader.integrity(), Integrity::Verified);
            }
        }
    }
}
