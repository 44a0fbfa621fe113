//! Cuts a stream of bytes into messages and what lies between them.
//!
//! It frames by JSON grammar, not by newlines, so it recovers the messages that a client would drop, and says what
//! was wrong with each. The result does not depend on how the bytes were split.

use super::scanner::{Scan, Scanner};
use super::{Envelope, Fault, Limits, Undecodable, json};

const BOM: &[u8] = b"\xef\xbb\xbf";
/// A line of noise is passed on in pieces of about this size.
const MAX_NOISE: usize = 64 << 10;
/// How many times over a byte may be scanned in search of a message inside broken JSON.
const RESCANS: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// One message a line: stdio and raw sockets.
    Lines,
    /// An HTTP body, where spacing is free.
    Body,
    /// The data of one server-sent event, which the event's end must follow.
    Event,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    Message {
        envelope: Envelope,
        bytes: Vec<u8>,
        faults: Vec<Fault>,
    },
    Noise(Vec<u8>),
    /// The start of a message that broke off.
    Head(Vec<u8>),
    /// The rest of a message whose start was not seen.
    Tail(Vec<u8>),
    /// A value past a limit.
    Skipped {
        reason: Undecodable,
        bytes: u64,
    },
}

/// What is known of the bytes before the current line's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    #[default]
    Clean,
    /// The stream was joined late, perhaps in the middle of a message.
    Unknown,
    /// Bytes were lost.
    Broken,
}

#[derive(Debug)]
enum State {
    /// Looking for an opening bracket.
    Seek,
    /// Scanning the value that opens at this offset.
    Value(usize),
    /// Waiting to see what follows the messages at these offsets.
    After { begin: usize, end: usize, envelope: Option<Envelope> },
    /// Discarding the rest of a line.
    Skip { reason: Undecodable, bytes: u64 },
}

/// Receives a frame, and how many bytes of the stream it accounts for, spacing included.
pub type Emit<'a> = &'a mut dyn FnMut(Frame, u64);

#[derive(Debug)]
pub struct Framer {
    mode: Mode,
    limit: usize,
    scanner: Scanner,
    buffer: Vec<u8>,
    /// The first byte of `buffer` that is in no frame yet.
    start: usize,
    /// The first byte that has not been looked at.
    at: usize,
    state: State,
    line: Start,
    /// Whether noise of the current line has been passed on.
    dirty: bool,
    /// Whether the current line opens with JSON that broke off.
    broken: bool,
    /// Whether a `Content-Length` header came last.
    header: bool,
    /// Spacing that no frame accounts for yet.
    spacing: u64,
    /// The bytes of the stream before `buffer`, and the bytes that have been scanned again.
    passed: u64,
    rescanned: u64,
}

impl Framer {
    pub fn new(mode: Mode, start: Start, limits: Limits) -> Self {
        Self {
            mode,
            limit: limits.message,
            scanner: Scanner::new(limits.depth),
            buffer: Vec::new(),
            start: 0,
            at: 0,
            state: State::Seek,
            line: start,
            dirty: false,
            broken: false,
            header: false,
            spacing: 0,
            passed: 0,
            rescanned: 0,
        }
    }

    /// The bytes in memory.
    pub fn held(&self) -> usize {
        self.buffer.len()
    }

    /// The bytes taken in that no frame accounts for yet.
    pub fn pending(&self) -> u64 {
        let skipped = if let State::Skip { bytes, .. } = self.state { bytes } else { 0 };
        self.buffer.len() as u64 + self.spacing + skipped
    }

    /// Whether an unfinished value opens as a message or a batch does.
    pub fn may_hold_message(&self) -> bool {
        match self.state {
            State::Value(begin) | State::After { begin, .. } => {
                let value = &self.buffer[begin..];
                opens_message(value.strip_prefix(b"[").map_or(value, <[u8]>::trim_ascii_start))
            }
            _ => false,
        }
    }

    /// From here on, frames as for another transport.
    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
    }

    pub fn push(&mut self, bytes: &[u8], emit: Emit) {
        self.buffer.extend_from_slice(bytes);
        self.run(emit);
        if matches!(self.state, State::Seek) && self.at - self.start > MAX_NOISE {
            self.text(self.at, emit);
        }
        self.compact();
    }

    /// The stream has gone quiet: passes on what would otherwise wait for bytes that may never come.
    pub fn idle(&mut self, emit: Emit) {
        if let State::Value(begin) = self.state
            && self.swallowed_a_line(begin)
        {
            self.retry(begin);
            self.run(emit);
        }
        match self.state {
            State::After { .. } => self.deliver(Some(Fault::Unterminated), emit),
            State::Seek if self.has_plain_text() => self.text(self.at, emit),
            _ => {}
        }
        self.compact();
    }

    /// The stream, body or event has ended. The framer is ready for another.
    pub fn end(&mut self, emit: Emit) {
        self.flush((self.mode == Mode::Lines).then_some(Fault::Unterminated), emit);
    }

    /// The view of the stream breaks off here, through no fault of the sender's.
    pub fn cut(&mut self, emit: Emit) {
        self.flush(None, emit);
        self.line = Start::Broken;
    }

    /// Gives up the unfinished message, to free its memory.
    pub fn shed(&mut self) {
        if let State::Value(_) = self.state {
            self.state =
                State::Skip { reason: Undecodable::HeldLimit, bytes: self.buffer.len() as u64 };
            (self.buffer, self.at) = (Vec::new(), 0);
        }
    }

    fn flush(&mut self, fault: Option<Fault>, emit: Emit) {
        while let State::Value(begin) = self.state {
            self.retry(begin);
            self.run(emit);
        }
        match self.state {
            State::After { .. } => self.deliver(fault, emit),
            State::Skip { .. } => self.skipped(emit),
            _ => self.text(self.buffer.len(), emit),
        }
        self.new_line();
        self.header = false;
        self.compact();
    }

    fn run(&mut self, emit: Emit) {
        while self.at < self.buffer.len() {
            match self.state {
                State::Seek => self.seek(emit),
                State::Value(begin) => self.scan(begin, emit),
                State::After { begin, end, .. } => self.look_past(begin, end, emit),
                State::Skip { .. } => self.skip(emit),
            }
        }
    }

    fn seek(&mut self, emit: Emit) {
        let Some(found) = memchr::memchr3(b'{', b'[', b'\n', &self.buffer[self.at..]) else {
            self.at = self.buffer.len();
            return;
        };
        self.at += found;
        if self.buffer[self.at] == b'\n' {
            self.at += 1;
            self.text(self.at, emit);
            self.new_line();
        } else {
            self.scanner.reset();
            self.state = State::Value(self.at);
        }
    }

    fn scan(&mut self, begin: usize, emit: Emit) {
        let room = begin.saturating_add(self.limit).min(self.buffer.len());
        match self.scanner.feed(&self.buffer[self.at..room]) {
            Scan::More if room < self.buffer.len() => {
                self.begin_skip(Undecodable::TooLarge, begin, room, emit)
            }
            Scan::More => self.at = room,
            Scan::TooDeep(at) => self.begin_skip(Undecodable::TooDeep, begin, self.at + at, emit),
            Scan::Invalid(at) => {
                self.at += at;
                self.retry(begin);
            }
            Scan::Done(length) => {
                self.at += length;
                let value = &self.buffer[begin..self.at];
                let envelope = Envelope::parse(value);
                if envelope.is_none()
                    && !json::elements(value).any(|member| Envelope::parse(member).is_some())
                {
                    if self.opens_line(begin) && self.line == Start::Unknown {
                        self.line = Start::Clean;
                    }
                    self.state = State::Seek;
                    return;
                }
                self.state = State::After { begin, end: self.at, envelope };
                if self.header {
                    self.deliver(None, emit);
                }
            }
        }
    }

    /// The value that opened at `begin` is broken. A message may still begin inside it.
    fn retry(&mut self, begin: usize) {
        self.broken |= self.opens_line(begin) && opens_message(&self.buffer[begin..self.at]);
        // Only the bytes up to here earn a rescan: how many more have come depends on the split.
        let rescanned = self.rescanned + (self.at - begin) as u64;
        if rescanned / RESCANS <= self.passed + self.at as u64 {
            self.rescanned = rescanned;
            self.at = begin + 1;
        }
        self.state = State::Seek;
    }

    /// Whether an unfinished value ends with a line that is a whole message, taken for one of its members.
    fn swallowed_a_line(&self, begin: usize) -> bool {
        let Some(value) = self.buffer[begin..].strip_suffix(b"\n") else { return false };
        memchr::memrchr(b'\n', value).is_some_and(|at| Envelope::parse(&value[at + 1..]).is_some())
    }

    /// Whether the unfinished line is noise, whatever may follow: not part of a message, nor its byte-order mark.
    fn has_plain_text(&self) -> bool {
        let mark = BOM.starts_with(self.buffer[self.start..].trim_ascii());
        self.mode == Mode::Lines && self.line == Start::Clean && !self.broken && !mark
    }

    fn opens_line(&self, begin: usize) -> bool {
        let before = &self.buffer[self.start..begin];
        !self.dirty
            && before.len() <= MAX_NOISE
            && before.strip_prefix(BOM).unwrap_or(before).trim_ascii_end().is_empty()
    }

    fn look_past(&mut self, begin: usize, end: usize, emit: Emit) {
        let byte = self.buffer[self.at];
        match byte {
            b'\n' if self.mode == Mode::Lines => {
                let crlf = self.buffer[self.at - 1] == b'\r';
                self.at += 1;
                self.deliver(crlf.then_some(Fault::Crlf), emit);
            }
            _ if byte.is_ascii_whitespace() && self.at - end < MAX_NOISE => self.at += 1,
            // A member of a larger value, whose start is broken or was not seen.
            b',' | b'}' | b']' if !self.opens_line(begin) || self.line != Start::Clean => {
                self.state = State::Seek
            }
            b'{' | b'[' => self.deliver(Some(Fault::Unterminated), emit),
            _ => self.deliver(Some(Fault::NoiseAfter), emit),
        }
    }

    /// Passes on the messages of `State::After`, and whatever stood before them.
    fn deliver(&mut self, ending: Option<Fault>, emit: Emit) {
        let State::After { begin, end, envelope } = std::mem::replace(&mut self.state, State::Seek)
        else {
            return;
        };
        let mut faults = Vec::new();
        if !self.opens_line(begin) {
            self.text(begin, emit);
            faults.extend((self.line != Start::Broken).then_some(Fault::NoiseBefore));
        } else if self.buffer[self.start..begin].starts_with(BOM) {
            faults.push(Fault::Bom);
        }
        if std::mem::take(&mut self.header) {
            faults.push(Fault::ContentLength);
        } else if self.mode == Mode::Lines
            && memchr::memchr(b'\n', &self.buffer[begin..end]).is_some()
        {
            faults.push(Fault::Multiline);
        }
        faults.extend(
            ending.filter(|fault| self.mode != Mode::Body || *fault != Fault::Unterminated),
        );
        let mut wire = self.take(self.at);
        let value = &self.buffer[begin..end];
        if let Some(envelope) = envelope {
            emit(message(envelope, value, faults), wire);
        } else {
            faults.push(Fault::Batch);
            for member in json::elements(value) {
                let frame = Envelope::parse(member)
                    .map(|envelope| message(envelope, member, faults.clone()));
                emit(
                    frame.unwrap_or_else(|| Frame::Noise(member.to_vec())),
                    std::mem::take(&mut wire),
                );
            }
        }
        self.new_line();
    }

    /// Passes on the bytes before `end`, which are no message.
    fn text(&mut self, end: usize, emit: Emit) {
        let bytes = &self.buffer[self.start..end];
        let text = bytes.trim_ascii();
        if text.is_empty() {
            self.spacing += bytes.len() as u64;
            self.start = end;
            return;
        }
        let named = |name: &[u8]| {
            text.get(..name.len()).is_some_and(|found| found.eq_ignore_ascii_case(name))
        };
        self.header = self.mode == Mode::Lines
            && (named(b"content-length:") || self.header && named(b"content-type:"));
        let frame = match self.line {
            _ if self.broken => Frame::Head(bytes.to_vec()),
            Start::Broken => Frame::Tail(bytes.to_vec()),
            Start::Unknown if text.ends_with(b"}") || bytes.len() > MAX_NOISE => {
                self.line = Start::Broken;
                Frame::Tail(bytes.to_vec())
            }
            _ => Frame::Noise(bytes.to_vec()),
        };
        self.dirty = true;
        emit(frame, self.take(end));
    }

    fn begin_skip(&mut self, reason: Undecodable, begin: usize, at: usize, emit: Emit) {
        self.text(begin, emit);
        self.state = State::Skip { reason, bytes: (at - begin) as u64 };
        (self.start, self.at) = (at, at);
        self.skip(emit);
    }

    fn skip(&mut self, emit: Emit) {
        let rest = &self.buffer[self.at..];
        let newline = memchr::memchr(b'\n', rest).filter(|_| self.mode == Mode::Lines);
        let length = newline.map_or(rest.len(), |at| at + 1);
        if let State::Skip { bytes, .. } = &mut self.state {
            *bytes += length as u64;
        }
        self.at += length;
        self.start = self.at;
        if newline.is_some() {
            self.skipped(emit);
            self.new_line();
        }
    }

    fn skipped(&mut self, emit: Emit) {
        if let State::Skip { reason, bytes } = std::mem::replace(&mut self.state, State::Seek) {
            emit(Frame::Skipped { reason, bytes }, bytes + std::mem::take(&mut self.spacing));
        }
    }

    /// Marks the bytes before `end` as framed, and counts them.
    fn take(&mut self, end: usize) -> u64 {
        (end - std::mem::replace(&mut self.start, end)) as u64 + std::mem::take(&mut self.spacing)
    }

    fn new_line(&mut self) {
        (self.line, self.dirty, self.broken) = (Start::Clean, false, false);
    }

    fn compact(&mut self) {
        let done = std::mem::take(&mut self.start);
        self.buffer.drain(..done);
        self.at -= done;
        self.passed += done as u64;
        match &mut self.state {
            State::Value(begin) => *begin -= done,
            State::After { begin, end, .. } => (*begin, *end) = (*begin - done, *end - done),
            _ => {}
        }
        // Thousands of idle streams must not each keep room for their largest message.
        if done > 0 && self.buffer.capacity() > (2 * self.buffer.len()).max(4096) {
            self.buffer.shrink_to_fit();
        }
    }
}

fn message(envelope: Envelope, bytes: &[u8], mut faults: Vec<Fault>) -> Frame {
    faults.extend(str::from_utf8(bytes).is_err().then_some(Fault::InvalidUtf8));
    faults.extend(json::has_lone_surrogate(bytes).then_some(Fault::LoneSurrogate));
    Frame::Message { envelope, bytes: bytes.to_vec(), faults }
}

/// Whether text begins as a message does, as far as it goes.
pub fn opens_message(text: &[u8]) -> bool {
    let key = text.strip_prefix(b"{").map_or(&[][..], <[u8]>::trim_ascii_start);
    let keys = ["\"jsonrpc\"", "\"id\"", "\"method\"", "\"params\"", "\"result\"", "\"error\""];
    !key.is_empty() && keys.iter().any(|name| name.bytes().zip(key).all(|(a, b)| a == *b))
}

#[cfg(test)]
mod tests;
