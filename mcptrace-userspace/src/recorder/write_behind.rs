//! Writes a file on a thread of its own, so that the time that the disk takes is not taken from reading the ring.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

const PIECE: usize = 256 << 10;
/// With this many pieces waiting, a write waits too.
const WAITING: usize = 32;

type Thread = JoinHandle<io::Result<()>>;

/// An error shows in a later call than the one that caused it. `flush` hands over, and only `close` waits.
pub struct WriteBehind {
    piece: Vec<u8>,
    writer: Option<(SyncSender<Vec<u8>>, Thread)>,
}

impl WriteBehind {
    pub fn new(mut file: File) -> Self {
        let (pieces, received) = mpsc::sync_channel::<Vec<u8>>(WAITING);
        let write = move || received.iter().try_for_each(|piece| file.write_all(&piece));
        Self { piece: Vec::new(), writer: Some((pieces, thread::spawn(write))) }
    }

    /// Waits until all is written.
    pub fn close(&mut self) -> io::Result<()> {
        let Some((pieces, thread)) = self.writer.take() else { return Ok(()) };
        // If the thread has ended, its result says why.
        let _ = pieces.send(std::mem::take(&mut self.piece));
        drop(pieces);
        thread.join().expect("writing a file does not panic")
    }
}

impl Write for WriteBehind {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(PIECE - self.piece.len());
        self.piece.reserve_exact(PIECE - self.piece.len());
        self.piece.extend_from_slice(&bytes[..taken]);
        if self.piece.len() == PIECE {
            self.flush()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        let (pieces, thread) = self.writer.as_ref().ok_or(io::Error::other("it is closed"))?;
        let piece = std::mem::take(&mut self.piece);
        if thread.is_finished() || !piece.is_empty() && pieces.send(piece).is_err() {
            return self.close();
        }
        Ok(())
    }
}

impl Drop for WriteBehind {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
