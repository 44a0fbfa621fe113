//! One body: its content coding, then events or plain JSON, then the framer.

use super::encoding::{Coding, Stopped};
use super::sse::{self, Events};
use super::{Head, Part};
use crate::protocol::Limits;
use crate::protocol::framing::{Frame, Framer, Mode, Start};

/// The most that is kept of a body's text that is no message, such as an error page.
const MAX_TEXT: usize = 16 << 10;
/// A compressed event stream has no end, so each of its bytes pays for this many decoded ones: about deflate's best.
const EXPANSION: usize = 1024;
/// What a record costs besides its text, so that a bomb of tiny messages is one too.
const PART_COST: usize = 1024;

pub struct Body {
    coding: Option<Coding>,
    /// Whether the head is unknown, so that the first bytes must tell the form.
    sniff: bool,
    /// Whether the rest is passed over.
    stopped: bool,
    content: Content,
    /// The decoded bytes that are not paid for, and their bound.
    debt: usize,
    limit: usize,
}

struct Content {
    events: Option<Events>,
    framer: Framer,
    text: Vec<u8>,
}

impl Body {
    /// `head` is `None`, or lacks its content type, after a late attach.
    pub fn new(head: Option<&Head>, limits: Limits, emit: &mut dyn FnMut(Part)) -> Self {
        let header = |name| head.and_then(|head| head.header(name)).map(str::to_ascii_lowercase);
        let media = header("content-type");
        let start = if head.is_some() { Start::Clean } else { Start::Unknown };
        let framer = Framer::new(Mode::Body, start, limits);
        let content = Content { events: None, framer, text: Vec::new() };
        // The slack is for the spacing and field names around a message of the limit's own size.
        let limit = limits.message.saturating_add(MAX_TEXT);
        let mut body =
            Self { coding: None, sniff: media.is_none(), stopped: false, content, debt: 0, limit };
        if media.is_some_and(|media| media.starts_with("text/event-stream")) {
            body.content.expect_events();
        }
        if let Some(name) = header("content-encoding").filter(|name| name != "identity") {
            body.coding = Coding::new(&name);
            if body.coding.is_none() {
                body.stop(
                    "unknown_encoding",
                    "a body has a content coding that cannot be read",
                    emit,
                );
            }
        }
        body
    }

    pub fn held(&self) -> usize {
        self.content.framer.held()
            + self.content.text.len()
            + self.coding.as_ref().map_or(0, Coding::window)
    }

    pub fn push(&mut self, bytes: &[u8], emit: &mut dyn FnMut(Part)) {
        if self.stopped || bytes.is_empty() {
            return;
        }
        if std::mem::take(&mut self.sniff) && self.coding.is_none() {
            match bytes {
                [0x1f, 0x8b, ..] => self.coding = Coding::new("gzip"),
                [0x28, 0xb5, 0x2f, 0xfd, ..] => self.coding = Coding::new("zstd"),
                _ if sse::opens_event(bytes) => self.content.expect_events(),
                _ => {}
            }
        }
        let content = &mut self.content;
        let Some(coding) = &mut self.coding else { return content.push(bytes, emit) };
        if content.events.is_some() {
            self.debt = self.debt.saturating_sub(bytes.len() * EXPANSION);
        }
        let decoded = coding.decode(bytes, |piece| {
            self.debt += piece.len();
            content.push(piece, &mut |part| {
                self.debt += PART_COST;
                emit(part);
            });
            if self.debt > self.limit { Err(Stopped) } else { Ok(()) }
        });
        if self.debt > self.limit {
            self.stop(
                "message_too_large",
                "a body decompresses past --max-message; its rest was passed over",
                emit,
            );
        } else if decoded.is_err() {
            self.stop(
                "bad_encoding",
                "a compressed body is damaged; its rest was passed over",
                emit,
            );
        }
    }

    pub fn idle(&mut self, emit: &mut dyn FnMut(Part)) {
        self.content.drive(Framer::idle, emit);
    }

    pub fn end(mut self, emit: &mut dyn FnMut(Part)) {
        // A last event with no blank line after it is one that clients drop.
        self.idle(emit);
        self.content.finish(Framer::end, emit);
    }

    /// Bytes were lost, or the capture ends. Only an uncompressed event stream can go on after that.
    pub fn cut(&mut self, emit: &mut dyn FnMut(Part)) {
        self.content.finish(Framer::cut, emit);
        match &mut self.content.events {
            Some(events) if self.coding.is_none() => *events = Events::default(),
            _ => self.stopped = true,
        }
    }

    pub fn shed(&mut self, emit: &mut dyn FnMut(Part)) {
        if self.coding.is_some() {
            self.stop(
                "held_limit",
                "a compressed body was passed over, to keep within --max-held",
                emit,
            );
        }
        self.content.framer.shed("held_limit");
    }

    fn stop(&mut self, reason: &'static str, detail: &'static str, emit: &mut dyn FnMut(Part)) {
        self.content.framer.cut(&mut |_, _| {});
        (self.stopped, self.coding) = (true, None);
        emit(Part::Missed(reason, detail));
    }
}

impl Content {
    fn expect_events(&mut self) {
        self.events = Some(Events::default());
        self.framer.set_mode(Mode::Event);
    }

    fn push(&mut self, bytes: &[u8], emit: &mut dyn FnMut(Part)) {
        match &mut self.events {
            Some(events) => events.push(bytes, &mut self.framer, emit),
            None => self.drive(|framer, emit| framer.push(bytes, emit), emit),
        }
    }

    /// Runs the framer, and gathers its lines of noise into one piece.
    fn drive(
        &mut self,
        act: impl FnOnce(&mut Framer, &mut dyn FnMut(Frame, u64)),
        emit: &mut dyn FnMut(Part),
    ) {
        let text = &mut self.text;
        act(&mut self.framer, &mut |frame, _| match frame {
            Frame::Noise(line) => text.extend(line.iter().take(MAX_TEXT - text.len())),
            frame => emit(Part::Frame(frame)),
        });
    }

    fn finish(
        &mut self,
        act: impl FnOnce(&mut Framer, &mut dyn FnMut(Frame, u64)),
        emit: &mut dyn FnMut(Part),
    ) {
        self.drive(act, emit);
        if let Some(events) = &mut self.events {
            events.dispatch(emit);
        }
        if !self.text.is_empty() {
            emit(Part::Frame(Frame::Noise(std::mem::take(&mut self.text))));
        }
    }
}
