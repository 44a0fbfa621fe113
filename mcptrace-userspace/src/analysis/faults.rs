//! What each fault in a message's framing or text means to the one who reads it.

use crate::protocol::Fault;

/// Whether the official clients lose a message with this fault, so that its call times out.
pub fn loses_message(fault: &Fault) -> bool {
    !matches!(fault, Fault::Crlf | Fault::InvalidUtf8 | Fault::LoneSurrogate | Fault::Other(_))
}

/// What is wrong, to follow "reply" or "request", and what to do about it.
pub fn explain(fault: &Fault) -> (&'static str, &'static str) {
    const STDERR: &str = "Print everything but messages to standard error.";
    match fault {
        Fault::Bom => (
            "starts with a byte-order mark; clients will drop it",
            "Write UTF-8 without a byte-order mark.",
        ),
        Fault::NoiseBefore => {
            ("has other text before it on its line; clients will drop it", STDERR)
        }
        Fault::NoiseAfter => ("has other text after it on its line; clients will drop it", STDERR),
        Fault::Unterminated => (
            "is unterminated: no newline follows it, so its reader keeps waiting",
            "End each message with a newline, and flush.",
        ),
        Fault::ContentLength => (
            "is framed with a Content-Length header, as in LSP; clients will drop it",
            "Write each message as one line, with no header.",
        ),
        Fault::Multiline => (
            "is pretty-printed over several lines; clients will drop it",
            "Serialise each message on one line.",
        ),
        Fault::Batch => (
            "is inside a batch, which this revision does not allow; clients will drop it",
            "Send each message alone, not in an array.",
        ),
        Fault::Crlf => {
            ("ends with CRLF; most clients accept that", "End lines with a bare newline.")
        }
        Fault::InvalidUtf8 => (
            "holds bytes that are not UTF-8; clients will replace them or fail",
            "Encode the output as UTF-8.",
        ),
        Fault::LoneSurrogate => (
            "holds a lone surrogate escape, which is no character; strict parsers refuse it",
            "Replace undecodable text before it is serialised.",
        ),
        Fault::Other(_) => ("has a fault that this release does not know", "Upgrade mcptrace."),
    }
}
