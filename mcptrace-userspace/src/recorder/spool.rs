//! Prints a live transcript on a thread of its own, so that a terminal that stalls costs lines and never evidence.
//! The lines also wait here while a full-screen command has the terminal.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::terminal::Terminal;
use crate::interrupts::Interrupts;

/// The most text that waits for the terminal.
const ROOM: usize = 16 << 20;
/// Text is handed over in pieces of about this size, so that a slow terminal is seen to make progress.
const PIECE: usize = 4096;
const POLL: Duration = Duration::from_millis(50);
/// How long the closing lines may still take after an interrupt.
const GRACE: Duration = Duration::from_secs(1);
/// How long a terminal must have been out of raw mode. Programs leave it for a moment as they start, or run an editor.
const SETTLE: Duration = Duration::from_secs(1);

/// Each write must be of whole lines.
pub struct Spool {
    piece: Vec<u8>,
    pieces: Sender<Vec<u8>>,
    waiting: Arc<AtomicUsize>,
    room: usize,
    /// The lines that have found no room since the last that did.
    dropped: u64,
    /// How the printing thread ended.
    ended: Receiver<io::Result<()>>,
}

impl Spool {
    pub fn new(mut stream: impl Write + Send + 'static, terminal: Arc<Terminal>) -> Self {
        let ((pieces, received), (end, ended)) = (mpsc::channel(), mpsc::channel());
        let waiting = Arc::new(AtomicUsize::new(0));
        let unprinted = waiting.clone();
        let print = move |piece: Vec<u8>| {
            wait_until_free(&terminal);
            stream.write_all(&piece)?;
            unprinted.fetch_sub(piece.len(), Relaxed);
            Ok(())
        };
        thread::spawn(move || end.send(received.iter().try_for_each(print)));
        Self { piece: Vec::new(), pieces, waiting, room: ROOM, dropped: 0, ended }
    }

    /// Drops nothing from now on, so that the closing lines are shown.
    pub fn keep_the_rest(&mut self) {
        self.room = usize::MAX;
    }

    /// Waits until all that was flushed is printed, until nothing has been for as long as `patience`, or until
    /// shortly after an interrupt.
    pub fn close(self, patience: Duration, interrupts: &Interrupts) -> io::Result<()> {
        drop(self.pieces);
        let (mut left, mut progressed) = (usize::MAX, Instant::now());
        while progressed.elapsed() < patience {
            if interrupts.take() {
                return self.ended.recv_timeout(GRACE).unwrap_or(Ok(()));
            }
            match self.ended.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) => {}
                result => return result.unwrap_or(Ok(())),
            }
            if self.waiting.load(Relaxed) < left {
                (left, progressed) = (self.waiting.load(Relaxed), Instant::now());
            }
        }
        Ok(())
    }

    fn hand_over(&mut self) {
        // After an overflow it waits for half of its room, or every other line would be a notice.
        if self.waiting.load(Relaxed) >= if self.dropped > 0 { self.room / 2 } else { self.room } {
            self.dropped += memchr::memchr_iter(b'\n', &self.piece).count() as u64;
            return self.piece.clear();
        }
        let mut text = match std::mem::take(&mut self.dropped) {
            0 if self.piece.is_empty() => return,
            0 => Vec::new(),
            lines => format!(
                "mcptrace: {lines} line{} not shown, because the terminal fell behind; -o FILE keeps everything\n",
                if lines == 1 { "" } else { "s" }
            )
            .into(),
        };
        text.append(&mut self.piece);
        self.waiting.fetch_add(text.len(), Relaxed);
        // If the thread has ended, `flush` says why.
        let _ = self.pieces.send(text);
    }
}

/// Returns at once unless a command has the terminal. Then it waits until the command has left it alone for a while.
fn wait_until_free(terminal: &Terminal) {
    let mut taken = terminal.is_taken().then(Instant::now);
    while terminal.is_shared() && taken.is_some_and(|time| time.elapsed() < SETTLE) {
        thread::sleep(POLL);
        if terminal.is_taken() {
            taken = Some(Instant::now());
        }
    }
}

impl Write for Spool {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        self.piece.extend_from_slice(text);
        if self.piece.len() >= PIECE {
            self.hand_over();
        }
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.hand_over();
        self.ended.try_recv().unwrap_or(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn lines_that_find_no_room_are_counted_in_their_place() {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut spool = Spool::new(writer, Arc::default());
        let (line, lines) = ("x".repeat(9999) + "\n", 2000);
        (0..lines).for_each(|_| spool.write_all(line.as_bytes()).unwrap());
        spool.keep_the_rest();
        spool.write_all(b"last\n").and_then(|()| spool.flush()).unwrap();
        let closing = thread::spawn(|| spool.close(Duration::MAX, &Interrupts::default()));
        let mut shown = String::new();
        reader.read_to_string(&mut shown).unwrap();
        closing.join().unwrap().unwrap();
        let kept = shown.matches('x').count() / 9999;
        assert!(kept * line.len() >= ROOM && kept < lines);
        let notice = format!("mcptrace: {} lines not shown", lines - kept);
        assert!(shown[kept * line.len()..].starts_with(&notice) && shown.ends_with("\nlast\n"));
    }
}
