//! Reads evidence as people really keep it: cut short, filtered, saved on Windows, or pretty-printed by jq.

use std::io::{self, BufRead, Read};

use serde::Serialize;
use sha2::{Digest as _, Sha256};

use super::{Coverage, Digest, Entry, FORMAT, Header, Record};
use crate::protocol::{Id, json};

/// The longest record. A message of the default limit can grow by half in Base64 and double in escapes.
const MAX_RECORD: u64 = 1 << 30;
/// The longest first record, so that a memory image given by mistake is refused without being read.
const MAX_HEADER: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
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
    #[error("line {0} is longer than any record; the file is damaged")]
    TooLong(u64),
}

/// Whether a file is as it was written. The hash shows change, not authorship.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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
    input: R,
    /// The text of the latest record, without its line ending.
    text: Vec<u8>,
    lines: u64,
    hash: Sha256,
    first: Option<Entry>,
    header: Option<Header>,
    integrity: Integrity,
    coverage: Coverage,
    /// The number of the first line that could not be read, and how many could not.
    damaged: Option<(u64, u64)>,
}

impl<R: BufRead> Reader<R> {
    /// Reads the first record, to refuse what is not evidence.
    pub fn new(mut input: R) -> Result<Self, ReadError> {
        if matches!(input.fill_buf()?, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..]) {
            return Err(ReadError::Utf16);
        }
        let mut reader = Self {
            input,
            text: Vec::new(),
            lines: 0,
            hash: Sha256::new(),
            first: None,
            header: None,
            integrity: Integrity::Unsealed,
            coverage: Coverage::default(),
            damaged: None,
        };
        match reader.read_text(MAX_HEADER) {
            Ok(true) => {}
            Ok(false) => return Err(ReadError::Empty),
            Err(ReadError::TooLong(_)) => return Err(reader.refusal()),
            Err(error) => return Err(error),
        }
        if matches!(reader.text.as_slice(), b"[" | [b'[', b'{', ..]) {
            return Err(ReadError::Array);
        }
        if let Some(format) =
            number(&reader.text, "format").filter(|&format| format > FORMAT.into())
        {
            return Err(ReadError::Newer(format));
        }
        let first = reader.parse().ok_or_else(|| reader.refusal())?;
        if let Record::Header(header) = &first.record {
            reader.header = Some(header.clone());
        }
        reader.first = Some(first);
        Ok(reader)
    }

    /// Why the first line is no record.
    fn refusal(&self) -> ReadError {
        match number(&self.text, "seq").is_some() && self.text.contains(&b'\r') {
            true => ReadError::BareReturns,
            false => ReadError::NotEvidence,
        }
    }

    /// `None` where a filter removed it.
    pub fn header(&self) -> Option<&Header> {
        self.header.as_ref()
    }

    /// The JSON of the record last yielded, with any fields that this release does not know.
    pub fn text(&self) -> &[u8] {
        &self.text
    }

    /// Final once the last record has been read, as are [`Self::coverage`] and [`Self::warnings`].
    pub fn integrity(&self) -> Integrity {
        if self.header.is_none() { Integrity::Mismatch } else { self.integrity }
    }

    pub fn coverage(&self) -> Coverage {
        let mut coverage = self.coverage.clone();
        match self.integrity() {
            Integrity::Verified => {}
            Integrity::Unsealed => coverage.add("unsealed"),
            Integrity::Mismatch => coverage.add("mismatch"),
        }
        if self.damaged.is_some() {
            coverage.add("unreadable_records");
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

    /// Appends a line, without its ending, to `text`. False at the end of the input.
    fn read_line(&mut self, limit: u64) -> Result<bool, ReadError> {
        let room = limit.saturating_sub(self.text.len() as u64);
        let length = (&mut self.input).take(room).read_until(b'\n', &mut self.text)?;
        self.lines += 1;
        if length as u64 == room {
            return Err(ReadError::TooLong(self.lines));
        }
        self.text.truncate(self.text.trim_ascii_end().len());
        Ok(length > 0)
    }

    /// Reads the text of one record. False at the end of the input.
    fn read_text(&mut self, limit: u64) -> Result<bool, ReadError> {
        self.text.clear();
        while self.text.is_empty() {
            if !self.read_line(limit)? {
                return Ok(false);
            }
            if self.text.starts_with(b"\xef\xbb\xbf") {
                self.text.drain(..3);
            }
        }
        // jq without -c spreads a record over lines, and leaves only its outer braces unindented.
        if self.text == b"{" {
            loop {
                let start = self.text.len();
                if !self.read_line(limit)? || self.text[start..] == *b"}" {
                    break;
                }
            }
        }
        Ok(true)
    }

    /// Interprets `text`. `None` for a record that is unknown or damaged.
    fn parse(&mut self) -> Option<Entry> {
        let parsed =
            member(&self.text, "type").and_then(json::string).zip(number(&self.text, "seq"));
        // Checking the text once spares the parser a check of each string.
        let parsed = parsed.zip(str::from_utf8(&self.text).ok());
        let entry = match parsed.map(|((tag, seq), text)| (Record::parse(&tag, text), seq)) {
            Some((Some(Ok(record)), seq)) => Some(Entry { seq, record }),
            Some((None, _)) => None,
            _ => {
                self.damaged.get_or_insert((self.lines, 0)).1 += 1;
                None
            }
        };
        if self.integrity == Integrity::Verified {
            self.integrity = Integrity::Mismatch;
        }
        let entry = entry.map(|entry| self.account(entry));
        self.hash.update(&self.text);
        self.hash.update(b"\n");
        entry
    }

    fn account(&mut self, mut entry: Entry) -> Entry {
        match &mut entry.record {
            Record::Summary(summary) => {
                let same = summary.sha256 == Digest(self.hash.clone().finalize().into());
                self.integrity = if same { Integrity::Verified } else { Integrity::Mismatch };
                self.coverage.merge(&summary.coverage);
            }
            Record::Gap(gap) => self.coverage.add(&gap.reason),
            // jq rounds long numbers, but cannot touch the token inside `raw`.
            Record::Message(message) if message.id.as_ref().is_some_and(may_be_rounded) => {
                message.id = json::get(message.bytes(), &["id"])
                    .and_then(Id::from_token)
                    .or(message.id.take());
            }
            _ => {}
        }
        entry
    }
}

fn may_be_rounded(id: &Id) -> bool {
    !id.is_string() && (id.token().len() > 15 || id.token().contains(['.', 'e']))
}

/// The first member of this name: `type` and `seq` lead a record, so this does not scan the rest.
fn member<'a>(record: &'a [u8], name: &str) -> Option<&'a [u8]> {
    json::members(record).find(|(key, _)| json::is_string(key, name)).map(|(_, value)| value)
}

fn number(record: &[u8], name: &str) -> Option<u64> {
    str::from_utf8(member(record, name)?).ok()?.parse().ok()
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = Result<Entry, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut entry = self.first.take();
        while entry.is_none() {
            match self.read_text(MAX_RECORD) {
                Ok(true) => entry = self.parse(),
                Ok(false) => return None,
                Err(error) => return Some(Err(error)),
            }
        }
        entry.map(Ok)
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
        let line = Writer::default().encode(&Gap::new("ring_full", "").into()).to_vec();
        assert_eq!(Reader::new(&line[..]).unwrap().coverage().reasons, ["ring_full", "mismatch"]);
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
