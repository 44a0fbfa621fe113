//! Cuts a file into the texts of its records, and hashes them as they were written.

use std::io::{BufRead, Read};
use std::ops::Range;

use sha2::{Digest as _, Sha256};

use super::{Digest, ReadError};
use crate::protocol::json;

/// One record's text, without line endings.
#[derive(Clone)]
pub struct Line {
    /// In the buffer that it was read into.
    pub place: Range<usize>,
    /// The bytes of the file that it takes up, line endings included.
    pub span: Range<u64>,
    /// Of its last line in the file.
    pub number: u64,
    /// For a summary: the hash of all the records before it, from its header on.
    pub hash: Option<Digest>,
}

pub struct Lines<R> {
    input: R,
    number: u64,
    offset: u64,
    hash: Sha256,
    /// Whether the last record was a summary that says that the capture goes on.
    is_continued: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, number: 0, offset: 0, hash: Sha256::new(), is_continued: false }
    }

    /// Appends the next record, of fewer than `limit` bytes, to `text`. `None` at the end of the input.
    pub fn read(&mut self, text: &mut Vec<u8>, limit: usize) -> Result<Option<Line>, ReadError> {
        let (start, mut offset) = (text.len(), self.offset);
        while text.len() == start {
            offset = self.offset;
            if !self.read_line(text, start + limit)? {
                return Ok(None);
            }
            if text[start..].starts_with(b"\xef\xbb\xbf") {
                text.drain(start..start + 3);
            }
        }
        // jq without -c spreads a record over lines, and leaves only its outer braces unindented.
        if text[start..] == *b"{" {
            loop {
                let last = text.len();
                if !self.read_line(text, start + limit)? || text[last..] == *b"}" {
                    break;
                }
            }
        }
        let record = &text[start..];
        let is_message = record.starts_with(br#"{"type":"message""#);
        let tag = if is_message { &[] } else { member(record, "type").unwrap_or_default() };
        // The files of a rotated capture may have been joined with `cat`, and each has a hash of its own.
        if self.is_continued && json::is_string(tag, "header") {
            self.hash = Sha256::new();
        }
        let is_summary = json::is_string(tag, "summary");
        self.is_continued = is_summary && member(record, "continued") == Some(b"true");
        let hash = is_summary.then(|| Digest(self.hash.clone().finalize().into()));
        self.hash.update(record);
        self.hash.update(b"\n");
        Ok(Some(Line {
            place: start..text.len(),
            span: offset..self.offset,
            number: self.number,
            hash,
        }))
    }

    /// Appends a line, without its ending, unless `text` would reach `most`. False at the end of the input.
    fn read_line(&mut self, text: &mut Vec<u8>, most: usize) -> Result<bool, ReadError> {
        let start = text.len();
        let length = (&mut self.input).take((most - start) as u64).read_until(b'\n', text)?;
        self.number += 1;
        self.offset += length as u64;
        if text.len() == most {
            return Err(ReadError::TooLong(self.number));
        }
        text.truncate(start + text[start..].trim_ascii_end().len());
        Ok(length > 0)
    }
}

/// The first member of this name: `type` and `seq` lead a record, so this does not scan the rest.
pub fn member<'a>(record: &'a [u8], name: &str) -> Option<&'a [u8]> {
    json::members(record).find(|(key, _)| json::is_string(key, name)).map(|(_, value)| value)
}

pub fn number(record: &[u8], name: &str) -> Option<u64> {
    str::from_utf8(member(record, name)?).ok()?.parse().ok()
}
