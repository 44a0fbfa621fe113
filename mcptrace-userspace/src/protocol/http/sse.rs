//! Server-sent events. The data of an event goes to the framer as it arrives, so it is held only once.

use super::Part;
use crate::protocol::framing::{Frame, Framer};

/// More of a field's name, an event's type or an event's text than is ever needed.
const MAX_TEXT: usize = 8192;

#[derive(Clone, Copy, Default, PartialEq)]
enum Field {
    /// Still reading the name.
    #[default]
    Name,
    Data,
    Event,
    Id,
    Other,
}

#[derive(Default)]
pub struct Events {
    field: Field,
    name: Vec<u8>,
    /// Whether the next byte is the first of a value, where one space is dropped.
    at_value: bool,
    /// Whether the last byte was a CR, whose LF is then no line of its own.
    after_cr: bool,
    event: Vec<u8>,
    has_data: bool,
    /// The event's data that is no message, until its type is known.
    text: Vec<u8>,
    resumable: bool,
}

impl Events {
    pub fn push(&mut self, mut bytes: &[u8], framer: &mut Framer, emit: &mut dyn FnMut(Part)) {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_cr) && bytes[0] == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let end = memchr::memchr2(b'\r', b'\n', bytes);
            self.line_text(&bytes[..end.unwrap_or(bytes.len())], framer, emit);
            let Some(end) = end else { break };
            self.after_cr = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
            if self.field == Field::Name && self.name.is_empty() {
                framer.end(&mut |frame, _| self.frame(frame, emit));
                self.dispatch(emit);
            } else if self.field == Field::Name {
                self.begin_value(framer, emit);
            }
            self.field = Field::Name;
        }
    }

    /// Passes on the text of an event that will have no end.
    pub fn dispatch(&mut self, emit: &mut dyn FnMut(Part)) {
        let text = std::mem::take(&mut self.text);
        match self.event.as_slice() {
            _ if text.is_empty() => {}
            b"endpoint" => emit(Part::Endpoint(String::from_utf8_lossy(&text).into_owned())),
            b"" | b"message" => emit(Part::Frame(Frame::Noise(text))),
            // Clients pass over other events, such as a `ping`.
            _ => {}
        }
        self.event.clear();
        self.has_data = false;
    }

    fn line_text(&mut self, mut text: &[u8], framer: &mut Framer, emit: &mut dyn FnMut(Part)) {
        if self.field == Field::Name {
            let colon = memchr::memchr(b':', text);
            append(&mut self.name, &text[..colon.unwrap_or(text.len())]);
            let Some(colon) = colon else { return };
            text = &text[colon + 1..];
            self.begin_value(framer, emit);
        }
        if !text.is_empty() && std::mem::take(&mut self.at_value) {
            text = text.strip_prefix(b" ").unwrap_or(text);
        }
        match self.field {
            Field::Data => framer.push(text, &mut |frame, _| self.frame(frame, emit)),
            Field::Event => append(&mut self.event, text),
            // An empty id gives a client nothing to resume from.
            Field::Id if !text.is_empty() && !self.resumable => {
                self.resumable = true;
                emit(Part::Resumable);
            }
            _ => {}
        }
    }

    fn begin_value(&mut self, framer: &mut Framer, emit: &mut dyn FnMut(Part)) {
        let name = std::mem::take(&mut self.name);
        self.at_value = true;
        self.field = Field::Other;
        match name.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&name) {
            b"data" => {
                self.field = Field::Data;
                if std::mem::replace(&mut self.has_data, true) {
                    framer.push(b"\n", &mut |frame, _| self.frame(frame, emit));
                }
            }
            b"event" => {
                self.field = Field::Event;
                self.event.clear();
            }
            b"id" => self.field = Field::Id,
            _ => {}
        }
    }

    fn frame(&mut self, frame: Frame, emit: &mut dyn FnMut(Part)) {
        match frame {
            Frame::Noise(text) if self.text.len() + text.len() <= MAX_TEXT => {
                self.text.extend(text)
            }
            frame => {
                if !self.text.is_empty() {
                    emit(Part::Frame(Frame::Noise(std::mem::take(&mut self.text))));
                }
                let is_message = matches!(frame, Frame::Message { .. });
                emit(match self.event.as_slice() {
                    name if is_message && !matches!(name, b"" | b"message") => {
                        Part::Mistyped(String::from_utf8_lossy(name).into(), frame)
                    }
                    _ => Part::Frame(frame),
                });
            }
        }
    }
}

fn append(text: &mut Vec<u8>, more: &[u8]) {
    text.extend(more.iter().take(MAX_TEXT - text.len()));
}

const FIELDS: [&[u8]; 5] = [b"data:", b"event:", b"id:", b"retry:", b":"];

/// Whether bytes begin with a field or a comment of an event stream.
pub fn opens_event(bytes: &[u8]) -> bool {
    match bytes {
        // The middle of a JSON object.
        [b':'] | [b':', b'"' | b'{' | b'[', ..] => false,
        _ => FIELDS.iter().any(|field| bytes.starts_with(field)),
    }
}

/// Whether more bytes could make these a field's name.
pub fn may_open_event(bytes: &[u8]) -> bool {
    FIELDS.iter().any(|field| field.starts_with(bytes))
}
