//! Undoes one layer of JSON escapes, and finds the way back.

use std::ops::Range;

use super::secret::Secret;

/// The length of a text up to its first `"` or `quote` that is not escaped.
pub fn until_quote(text: &str, quote: u8) -> usize {
    let (bytes, mut at) = (text.as_bytes(), 0);
    while let Some(found) =
        bytes.get(at..).and_then(|rest| memchr::memchr3(b'"', quote, b'\\', rest))
    {
        if bytes[at + found] != b'\\' {
            return at + found;
        }
        at += found + 2;
    }
    text.len()
}

/// The pieces between the quotes that are not escaped. A fragment does not say which of them are strings.
pub fn between_quotes(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let start = at;
        at += until_quote(text.get(start..)?, b'"') + 1;
        Some(start..at - 1)
    })
}

pub struct Decoded<'a> {
    source: &'a str,
    pub text: String,
}

impl<'a> Decoded<'a> {
    /// `None` where there is no escape to undo.
    pub fn new(source: &'a str) -> Option<Self> {
        memchr::memchr(b'\\', source.as_bytes())?;
        let mut text = String::with_capacity(source.len());
        for (plain, escape) in runs(source) {
            text.push_str(plain);
            text.extend(escape.map(|(c, _)| c));
        }
        (text.len() < source.len()).then_some(Self { source, text })
    }

    /// Turns ranges of the decoded text into ranges of the source.
    pub fn locate(&self, mut secrets: Vec<Secret>) -> Vec<Secret> {
        let ends =
            secrets.iter_mut().flat_map(|secret| [&mut secret.range.start, &mut secret.range.end]);
        let mut ends: Vec<_> = ends.collect();
        ends.sort();
        let mut ends = ends.into_iter().peekable();
        let (mut decoded, mut saved) = (0, 0);
        for (plain, escape) in runs(self.source) {
            decoded += plain.len();
            while let Some(end) = ends.next_if(|end| **end <= decoded) {
                *end += saved;
            }
            let Some((c, length)) = escape.filter(|_| ends.peek().is_some()) else { break };
            decoded += c.len_utf8();
            saved += length - c.len_utf8();
        }
        secrets
    }
}

/// Each run of plain text, with the character and the length of the escape that ends it.
fn runs(text: &str) -> impl Iterator<Item = (&str, Option<(char, usize)>)> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest?;
        let (plain, tail) = text.split_at(text.find('\\').unwrap_or(text.len()));
        let escape = (!tail.is_empty()).then(|| escape(tail).unwrap_or(('\\', 1)));
        rest = escape.map(|(_, length)| &tail[length..]);
        Some((plain, escape))
    })
}

fn escape(text: &str) -> Option<(char, usize)> {
    let c = match text.as_bytes().get(1)? {
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        b'b' => '\x08',
        b'f' => '\x0c',
        &c @ (b'"' | b'\\' | b'/') => c.into(),
        b'u' => {
            let unit = u32::from_str_radix(text.get(2..6)?, 16).ok()?;
            return Some((char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER), 6));
        }
        _ => return None,
    };
    Some((c, 2))
}
