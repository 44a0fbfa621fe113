//! One end's view of a pipe or connection: finds out what it speaks, with no flag to say, and decodes it.

use super::Limits;
use super::framing::{Frame, Framer, Mode, Start};
use super::http::{Http1, Http2, Key, Part};

/// What a direction of the connection gave.
#[derive(Debug, PartialEq)]
pub enum Piece {
    /// A frame of the line transports, and the bytes of the stream that it accounts for.
    Line(Frame, u64),
    Http(Key, Part),
}

/// Each piece with its direction: 0 for what this end read, 1 for what it wrote.
pub type Pieces = Vec<(usize, Piece)>;

enum Protocol {
    Lines(Box<[Framer; 2]>),
    Http1(Box<Http1>),
    Http2(Box<Http2>),
}

pub struct Wire {
    protocol: Protocol,
    /// Whether the protocol is settled. A socket is read as lines until a call shows HTTP, or a line is a message.
    settled: bool,
    /// The first bytes of a call, while they are too few to tell the protocol or the place in it.
    doubt: [Vec<u8>; 2],
    limits: Limits,
}

fn lines(way: usize, out: &mut Pieces) -> impl FnMut(Frame, u64) {
    move |frame, wire| out.push((way, Piece::Line(frame, wire)))
}

fn http(out: &mut Pieces) -> impl FnMut(usize, Key, Part) {
    |way, key, part| out.push((way, Piece::Http(key, part)))
}

impl Wire {
    pub fn new(socket: bool, start: Start, limits: Limits) -> Self {
        let protocol =
            Protocol::Lines([(); 2].map(|()| Framer::new(Mode::Lines, start, limits)).into());
        Self { protocol, settled: !socket, doubt: Default::default(), limits }
    }

    pub fn is_http(&self) -> bool {
        !matches!(self.protocol, Protocol::Lines(_))
    }

    pub fn is_settled(&self) -> bool {
        self.settled
    }

    /// The bytes in memory.
    pub fn held(&self) -> usize {
        match &self.protocol {
            Protocol::Lines(framers) => framers.iter().map(Framer::held).sum(),
            Protocol::Http1(decoder) => decoder.held(),
            Protocol::Http2(decoder) => decoder.held(),
        }
    }

    /// The bytes of a line transport that no piece accounts for yet.
    pub fn pending(&self, way: usize) -> u64 {
        if let Protocol::Lines(framers) = &self.protocol { framers[way].pending() } else { 0 }
    }

    pub fn push(&mut self, way: usize, bytes: &[u8], call_start: bool, out: &mut Pieces) {
        let adrift = matches!(&self.protocol, Protocol::Http1(decoder) if decoder.is_adrift(way));
        if self.settled && !adrift || !call_start && self.doubt[way].is_empty() {
            self.release_doubt(way, out);
            return self.decode(way, bytes, call_start, out);
        }
        let mut joined = std::mem::take(&mut self.doubt[way]);
        let bytes = if joined.is_empty() {
            bytes
        } else {
            joined.extend(bytes);
            &joined
        };
        if Http1::recognises(bytes) {
            self.become_http(Protocol::Http1(Http1::new(self.limits).into()), out);
        } else if Http2::recognises(bytes) {
            self.become_http(Protocol::Http2(Http2::new(self.limits).into()), out);
        } else if (Http1::may_recognise(bytes) || Http2::may_recognise(bytes))
            && self.pending(way) == 0
        {
            return self.doubt[way].extend(bytes);
        }
        self.decode(way, bytes, true, out);
    }

    fn decode(&mut self, way: usize, bytes: &[u8], call_start: bool, out: &mut Pieces) {
        let before = out.len();
        match &mut self.protocol {
            Protocol::Lines(framers) => framers[way].push(bytes, &mut lines(way, out)),
            Protocol::Http1(decoder) => {
                let upgraded = decoder.push(way, bytes, call_start, &mut http(out));
                if let Some(rest) = upgraded {
                    self.protocol = Protocol::Http2(Http2::upgraded(self.limits).into());
                    self.decode(way, rest, true, out);
                }
            }
            Protocol::Http2(decoder) => decoder.push(way, bytes, call_start, &mut http(out)),
        }
        let clean = |piece: &Piece| matches!(piece, Piece::Line(Frame::Message { faults, .. }, _) if faults.is_empty());
        self.settled = self.settled || out[before..].iter().any(|(_, piece)| clean(piece));
    }

    /// What the line framers hold is the body of an exchange whose head came before the attach.
    fn become_http(&mut self, protocol: Protocol, out: &mut Pieces) {
        let Protocol::Lines(framers) = &mut self.protocol else { return };
        for (way, framer) in framers.iter_mut().enumerate() {
            framer.set_mode(Mode::Body);
            framer.cut(&mut |frame, _| out.push((way, Piece::Http(0, Part::Frame(frame)))));
        }
        (self.protocol, self.settled) = (protocol, true);
    }

    fn release_doubt(&mut self, way: usize, out: &mut Pieces) {
        if !self.doubt[way].is_empty() {
            let bytes = std::mem::take(&mut self.doubt[way]);
            self.decode(way, &bytes, true, out);
        }
    }

    /// A direction has gone quiet.
    pub fn idle(&mut self, way: usize, out: &mut Pieces) {
        match &mut self.protocol {
            Protocol::Lines(framers) => framers[way].idle(&mut lines(way, out)),
            Protocol::Http1(decoder) => decoder.idle(way, &mut http(out)),
            Protocol::Http2(decoder) => decoder.idle(way, &mut http(out)),
        }
    }

    /// A direction has closed.
    pub fn end(&mut self, way: usize, out: &mut Pieces) {
        self.release_doubt(way, out);
        match &mut self.protocol {
            Protocol::Lines(framers) => framers[way].end(&mut lines(way, out)),
            Protocol::Http1(decoder) => decoder.end(way, &mut http(out)),
            Protocol::Http2(decoder) => decoder.end(way, &mut http(out)),
        }
    }

    /// This many bytes of a direction were not seen; `u64::MAX` where the capture ends.
    pub fn lose(&mut self, way: usize, bytes: u64, out: &mut Pieces) {
        self.release_doubt(way, out);
        match &mut self.protocol {
            Protocol::Lines(framers) => framers[way].cut(&mut lines(way, out)),
            Protocol::Http1(decoder) => decoder.lose(way, bytes, &mut http(out)),
            Protocol::Http2(decoder) => decoder.lose(way, &mut http(out)),
        }
    }

    /// Gives up the unfinished messages of a direction, to free their memory.
    pub fn shed(&mut self, way: usize, out: &mut Pieces) {
        match &mut self.protocol {
            Protocol::Lines(framers) => framers[way].shed("held_limit"),
            Protocol::Http1(decoder) => decoder.shed(way, &mut http(out)),
            Protocol::Http2(decoder) => decoder.shed(way, &mut http(out)),
        }
    }
}
