//! Cuts one process's writes into lines, each of which is a `log` record.

use memchr::{memchr, memmem};

use crate::evidence::{Log, Record, Time};

/// A line is written once it is this long, finished or not.
const MAX_LINE: usize = 16 << 10;

pub struct Lines {
    pid: u32,
    unfinished: Vec<u8>,
    /// The bytes that were left out before `unfinished`.
    skipped: u64,
    last_write: Time,
}

impl Lines {
    pub fn new(pid: u32) -> Self {
        Self { pid, unfinished: Vec::new(), skipped: 0, last_write: Time::default() }
    }

    pub fn last_write(&self) -> Time {
        self.last_write
    }

    /// Adds bytes that followed `skipped` others which were not kept.
    pub fn add(&mut self, time: Time, skipped: u64, mut bytes: &[u8], out: &mut Vec<Record>) {
        if skipped > 0 {
            self.flush(out);
            // A secret that has lost its prefix could not be masked, so the cut line goes too, unless it is all there is.
            let cut = memchr(b'\n', bytes).map(|end| end + 1).filter(|cut| *cut < bytes.len());
            self.skipped += skipped + cut.unwrap_or(0) as u64;
            bytes = &bytes[cut.unwrap_or(0)..];
        }
        self.last_write = time;
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.unfinished.extend_from_slice(piece);
            let is_whole = piece.ends_with(b"\n") && !is_open_key(&self.unfinished);
            if is_whole || self.unfinished.len() >= MAX_LINE {
                self.flush(out);
            }
        }
    }

    /// Writes the unfinished line.
    pub fn flush(&mut self, out: &mut Vec<Record>) {
        if !self.unfinished.is_empty() {
            let skipped = Some(std::mem::take(&mut self.skipped)).filter(|bytes| *bytes > 0);
            let log = Log { time: Some(self.last_write), pid: self.pid, skipped, ..Log::default() };
            out.push(log.with_bytes(std::mem::take(&mut self.unfinished)).into());
        }
    }
}

/// The lines of a key in PEM form stay in one record, because alone they could not be recognised and masked.
fn is_open_key(text: &[u8]) -> bool {
    memmem::find(text, b"-----BEGIN ").is_some() && memmem::find(text, b"-----END ").is_none()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn logs(writes: &[(u64, &[u8])]) -> Vec<(u64, Vec<u8>)> {
        let (mut lines, mut out) = (Lines::new(1), Vec::new());
        writes.iter().for_each(|(skipped, bytes)| lines.add(Time(0), *skipped, bytes, &mut out));
        lines.flush(&mut out);
        let log = |record| match record {
            Record::Log(log) => (log.skipped.unwrap_or(0), log.bytes().to_vec()),
            other => panic!("{other:?}"),
        };
        out.into_iter().map(log).collect()
    }

    #[test]
    fn lines_are_joined_across_writes_and_never_across_a_skip() {
        let found = logs(&[(0, b"one\ntw"), (0, b"o\nthr"), (100, b"ve\nsix\n")]);
        let expected = [(0, "one\n"), (0, "two\n"), (0, "thr"), (103, "six\n")];
        assert_eq!(found, expected.map(|(skipped, text)| (skipped, text.into())));
    }

    #[test]
    fn a_key_stays_in_one_record() {
        let key = b"key: -----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n";
        assert_eq!(logs(&[(0, key), (0, b"next\n")]), [(0, key.to_vec()), (0, b"next\n".to_vec())]);
    }

    proptest! {
        #![proptest_config(crate::protocol::cases::seeded(300))]

        #[test]
        fn every_byte_is_kept_or_counted(
            writes in prop::collection::vec((0u64..3, "[a\n]{1,9}"), 0..12),
        ) {
            let writes: Vec<_> = writes.iter().map(|(skip, text)| (*skip, text.as_bytes())).collect();
            let written: u64 = writes.iter().map(|(skip, text)| skip + text.len() as u64).sum();
            let found: u64 = logs(&writes).iter().map(|(skip, text)| skip + text.len() as u64).sum();
            prop_assert_eq!(found, written);
        }
    }
}
