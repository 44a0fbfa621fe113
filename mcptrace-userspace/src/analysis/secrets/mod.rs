//! Finds secrets in captured text, and masks them.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

static KEYED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i-u)((?:password|secret|token|api_?key)\\*"?\s*[:=]\s*\\*"?)[\w.+/=-]+"#)
        .expect("the pattern is valid")
});

/// Masks secrets, unless they are to be revealed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Masker {
    pub reveal: bool,
}

impl Masker {
    /// Masks any text. JSON stays JSON.
    pub fn text(self, text: &str) -> Cow<'_, str> {
        if self.reveal { text.into() } else { KEYED.replace_all(text, "${1}[masked]") }
    }

    /// The start of captured bytes, masked and then cut to `length` characters and an ellipsis.
    pub fn excerpt(self, bytes: &[u8], length: usize) -> String {
        let text = String::from_utf8_lossy(bytes);
        let text = self.text(&text);
        match text.char_indices().nth(length) {
            Some((end, _)) => format!("{}…", &text[..end]),
            None => text.into_owned(),
        }
    }

    /// Masks a command line, where a secret may follow its flag as a word of its own.
    pub fn command(self, words: &[String]) -> Vec<String> {
        words.iter().map(|word| self.text(word).into_owned()).collect()
    }
}

/// Whether a character draws nothing, or changes the order in which others are drawn.
pub fn is_invisible(c: char) -> bool {
    matches!(c,
        '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{180e}' | '\u{200b}'..='\u{200f}'
        | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{3164}' | '\u{feff}' | '\u{ffa0}'
        | '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e01ef}')
}
