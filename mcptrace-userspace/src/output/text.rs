//! Captured text made harmless, and quantities made readable.

use std::borrow::Cow;
use std::fmt::{self, Display, Formatter, Write};
use std::time::Duration;

use bytesize::ByteSize;

use crate::analysis::masked::Showable;
use crate::analysis::secrets::is_invisible;
use crate::evidence::{Coverage, GapReason};

/// Writes controls, line breaks and characters that hide or reorder text as JSON escapes, so that the text is one
/// line that can only print. JSON stays JSON, with the same value.
pub fn safe(text: &str) -> Cow<'_, str> {
    let unsafe_char = |c: char| c.is_control() || is_invisible(c);
    let printable_ascii = text.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
    if printable_ascii || !text.contains(unsafe_char) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len() + 16);
    for c in text.chars() {
        match c {
            '\n' => shown.push_str("\\n"),
            '\r' => shown.push_str("\\r"),
            '\t' => shown.push_str("\\t"),
            c if unsafe_char(c) => {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    let _ = write!(shown, "\\u{unit:04x}");
                }
            }
            c => shown.push(c),
        }
    }
    shown.into()
}

/// Shows as `0.21 ms`, `14 ms`, `2.5 s` or `12 min`.
#[derive(Clone, Copy)]
pub struct Lasted(Duration);

pub fn duration(duration: Duration) -> Lasted {
    Lasted(duration)
}

impl Showable for Lasted {}

impl Display for Lasted {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (micros, seconds) = (self.0.as_micros().min(u64::MAX.into()) as u64, self.0.as_secs());
        match micros {
            0..1_000 => write!(f, "0.{:02} ms", micros / 10),
            1_000..10_000 => write!(f, "{}.{} ms", micros / 1_000, micros / 100 % 10),
            10_000..1_000_000 => write!(f, "{} ms", micros / 1_000),
            1_000_000..10_000_000 => write!(f, "{seconds}.{} s", micros / 100_000 % 10),
            10_000_000..600_000_000 => write!(f, "{seconds} s"),
            _ => write!(f, "{} min", seconds / 60),
        }
    }
}

/// Shows as `200 B` or `2.0 MiB`.
pub fn size(bytes: u64) -> ByteSize {
    ByteSize(bytes)
}

/// A number and a noun. It shows as `1 call` or `2 calls`.
pub struct Counted<'a>(pub u64, pub &'a str);

impl Showable for Counted<'static> {}

impl Display for Counted<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.0, self.1, if self.0 == 1 { "" } else { "s" })
    }
}

/// Such as `1 call` or `2 calls`.
pub fn count(number: u64, noun: &str) -> String {
    Counted(number, noun).to_string()
}

/// Says how to get the next page.
pub fn more_rows(next: usize, total: usize) -> String {
    format!("{} more of {total} rows; continue with --offset {next}", total - next)
}

/// Such as `complete` or `partial (ring_full, unsealed)`.
pub fn coverage(coverage: &Coverage) -> String {
    match coverage.reasons.as_slice() {
        _ if coverage.is_complete() => "complete".into(),
        [] => "partial".into(),
        reasons => format!(
            "partial ({})",
            safe(&reasons.iter().map(GapReason::as_str).collect::<Vec<_>>().join(", "))
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_bidi_controls_become_text() {
        assert_eq!(safe("a\x1b[2J\u{9b}\u{202e}\n한"), "a\\u001b[2J\\u009b\\u202e\\n한");
        assert_eq!(safe("\u{e0041}"), "\\udb40\\udc41");
    }

    #[test]
    fn durations_keep_two_figures() {
        let shown = [210, 3_400, 14_900, 2_550_000, 10_000_000, 720_000_000]
            .map(|micros| duration(Duration::from_micros(micros)).to_string());
        assert_eq!(shown, ["0.21 ms", "3.4 ms", "14 ms", "2.5 s", "10 s", "12 min"]);
    }
}
