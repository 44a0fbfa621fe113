//! Reads an evidence file that is still being written.

use std::io::{self, Read};
use std::time::Duration;

use memchr::memmem;

const POLL: Duration = Duration::from_millis(100);
/// How the last record begins. Inside a string its quotes would be escaped.
const SUMMARY: &[u8] = br#"{"type":"summary""#;

/// Waits at the end of a file for more, until its summary has been read.
pub struct Follow<R> {
    source: R,
    /// The end of what was read, in case the summary's start is split between two reads.
    tail: Vec<u8>,
    sealing: bool,
}

impl<R> Follow<R> {
    pub fn new(source: R) -> Self {
        Self { source, tail: Vec::new(), sealing: false }
    }
}

impl<R: Read> Read for Follow<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.source.read(buffer)?;
            self.tail.drain(..self.tail.len().saturating_sub(SUMMARY.len()));
            self.tail.extend(&buffer[..length]);
            self.sealing |= memmem::find(&self.tail, SUMMARY).is_some();
            if length > 0
                || buffer.is_empty()
                || self.sealing && self.tail.trim_ascii_end().ends_with(b"\"}")
            {
                return Ok(length);
            }
            std::thread::sleep(POLL);
        }
    }
}
