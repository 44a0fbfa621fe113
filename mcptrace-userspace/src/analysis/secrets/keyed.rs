//! Secrets that only their key gives away, such as a short password.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::escapes::until_quote;
use super::looks::{is_code, is_locator, is_placeholder, is_random, is_reference};
use super::names::{Telling, WORDS, classify};
use super::secret::{Certainty, Secret};

const MAX_NAME: usize = 64;
/// Of a value with no quotes.
const MAX_BARE: usize = 4096;
/// How far each key looks ahead at first, so that a text of nothing but keys still takes little time.
const GLANCE: usize = 128;

static WORD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("(?i-u){WORDS}")).expect("the pattern is valid"));

/// What can stand between a key and its value, in data, in code, in a shell and in prose.
static SEPARATOR: LazyLock<Regex> = LazyLock::new(|| {
    let separators = [
        // {"name": KEY, "value": …}, in JSON, YAML or XML.
        r#"["']?\s*,?\s*["']?[Vv]alue["']?\s*[:=]\s*"#,
        // A YAML block.
        r":[ ]*[|>]-?[ ]*\r?\n[ ]+",
        // KEY: str = …
        r":[ ]*&?[A-Za-z]+[ ]=[ ]+",
        // With a terminal's colours around the key and the sign.
        r#""?(?:\x1b\[[0-9;]*m)+"?[ ]*[:=][ ]*(?:\x1b\[[0-9;]*m[ ]*)*|[ ]*[:=][ ]*(?:\x1b\[[0-9;]*m)+"#,
        r#""\s*:\s*"#,
        r#"["']?\]?[ \t]*(?::=|=>|=|:)[ \t]*"#,
        r#"["']\s*,\s*"#,
        r">(?:<!\[CDATA\[)?",
        // A setter's argument, a cell of a table, and a query inside a query.
        r"\(|[ ]*\|[ ]*|%3[Dd]",
        r"[ \t]+(?:is:?[ ]+)?",
    ];
    // The value may be in a list, under a key of its own, in a constructor, or have a letter before its quote.
    let wrapper =
        r#"(?:(\[\s*|\{\s*["']?value["']?\s*:\s*|(?:Some|SecretStr|String::from)\(|[bru@])["'])?"#;
    Regex::new(&format!("(?-u)^({}){wrapper}", separators.join("|")))
        .expect("the patterns are valid")
});

/// Whether a word is a flag, such as `--api-key`, whose value is a secret.
pub fn is_flag(word: &str) -> bool {
    word.starts_with('-') && !word.contains('=') && is_telling(word)
}

/// Whether any value under this key is to be masked.
pub fn is_telling(key: &str) -> bool {
    key.len() <= MAX_NAME && classify(key).is_some_and(|(telling, _)| telling != Telling::Hint)
}

pub fn find(text: &str, depth: u32) -> Vec<Secret> {
    let in_name = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
    let (mut found, mut at) = (Vec::<Secret>::new(), 0);
    while let Some(word) = WORD.find_at(text, at) {
        let start = word.start()
            - text[at..word.start()].bytes().rev().take(MAX_NAME).take_while(in_name).count();
        let end = word.end() + text[word.end()..].bytes().take_while(in_name).count();
        if let Some((key, value)) = Key::read(text, start..end) {
            // A long value that is no secret may still have one in its last part.
            at = text.floor_char_boundary(
                key.values(text, value, depth, &mut found).saturating_sub(GLANCE),
            );
        }
        at = found.last().map_or(0, |secret| secret.range.end).max(end).max(at);
    }
    found
}

struct Key<'a> {
    name: &'a str,
    telling: Telling,
    /// Whether a random value is probably a credential.
    is_sure: bool,
    separator: &'a str,
    is_list: bool,
    /// The text before the name.
    before: &'a str,
}

impl<'a> Key<'a> {
    /// The key whose name is at `range`, and where its value begins.
    fn read(text: &'a str, range: Range<usize>) -> Option<(Self, usize)> {
        let (before, name, rest) = (&text[..range.start], &text[range.clone()], &text[range.end..]);
        // In prose a word follows, and it cannot be a value unless the name is a flag or the word is long.
        let is_short_word = |next: &str| next.bytes().take(12).any(|byte| byte == b' ');
        let is_prose = rest.strip_prefix(' ').is_some_and(|next| {
            next.starts_with(char::is_alphabetic)
                && is_short_word(next.trim_start_matches("is").trim_start_matches([':', ' ']))
        });
        if name.len() > MAX_NAME || is_prose && !name.starts_with('-') {
            return None;
        }
        let (mut telling, is_sure) = classify(name)?;
        let groups = SEPARATOR.captures(rest)?;
        let (separator, wrapper) = (groups.get(1)?, groups.get(2));
        let start = range.end + wrapper.map_or(separator.end(), |wrapper| wrapper.end());
        let separator = separator.as_str();
        let is_assigned = match separator {
            ">" => {
                rest.bytes().take(2 * GLANCE).skip_while(|byte| *byte != b'<').nth(1) == Some(b'/')
            }
            // `/etc/passwd: Permission denied`
            _ if before.ends_with('/') && name == "passwd" => false,
            _ => {
                separator.contains([':', '=']) && !separator.contains(" is")
                    || name.starts_with('-')
            }
        };
        if !is_assigned {
            telling = Telling::Hint;
        }
        let is_list = wrapper.is_some_and(|wrapper| wrapper.as_str().starts_with('['));
        Some((Self { name, telling, is_sure, separator, is_list, before }, start))
    }

    /// Returns how far it read without finding quotes.
    fn values(&self, text: &str, mut start: usize, depth: u32, found: &mut Vec<Secret>) -> usize {
        while let Some((range, form)) = self.extent(&text[start..]) {
            let range = start + range.start..start + range.end;
            if let Some(certainty) = self.certainty(&text[range.clone()], form) {
                let name = self.name.trim_start_matches('-').to_ascii_lowercase();
                let number_depth = (form == Form::Number).then_some(depth);
                found.push(Secret {
                    number_depth,
                    ..Secret::new(text, range.clone(), &name, certainty)
                });
            }
            let after = text.get(range.end + 1..).filter(|_| self.is_list);
            let next =
                after.and_then(|after| after.trim_start().strip_prefix(',')).map(str::trim_start);
            let Some(next) = next.filter(|next| next.starts_with(['"', '\''])) else {
                return if form == Form::Bare { range.end } else { 0 };
            };
            start = text.len() - next.len();
        }
        0
    }

    /// Where the value is at the start of `rest`. It never holds a double quote that is not escaped.
    fn extent(&self, rest: &str) -> Option<(Range<usize>, Form)> {
        let is_json_key = self.separator.starts_with('"') || self.separator.contains("alue\"");
        match *rest.as_bytes().first()? {
            // In `"enter a password: ",` the quote ends a string, and begins no value.
            b'"' | b'\''
                if !is_json_key
                    && rest[1..].trim_start().starts_with([',', ':', '}', ']', ')']) =>
            {
                None
            }
            quote @ (b'"' | b'\'' | b'`') => {
                Some((1..1 + until_quote(&rest[1..], quote), Form::Quoted))
            }
            _ if is_json_key => {
                let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
                let is_whole = !rest[digits..].starts_with(['.', 'e', 'E']);
                (is_whole && self.telling == Telling::Password).then_some((0..digits, Form::Number))
            }
            _ => {
                let within = |limit| self.bare_length(&rest[..rest.floor_char_boundary(limit)]);
                let length = within(GLANCE)?;
                // The glance may have ended inside a character, or inside the next setting's name.
                let length = if length < GLANCE - 32 { length } else { within(MAX_BARE)? };
                Some((0..length, Form::Bare))
            }
        }
    }

    /// Whether it is set as a shell sets a variable.
    fn is_variable(&self) -> bool {
        self.separator == "="
            && self.telling != Telling::Hint
            && !self.name.contains(char::is_lowercase)
    }

    /// Whether the key begins its line, as in a file of settings.
    fn begins_line(&self) -> bool {
        let before = &self.before
            [self.before.floor_char_boundary(self.before.len().saturating_sub(MAX_NAME))..];
        let before = before.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '.');
        let before = before.trim_end_matches([' ', '\t', '-']).trim_end_matches("export");
        !self.name.starts_with('-') && (before.is_empty() || before.ends_with(['\n', '"']))
    }

    fn bare_length(&self, rest: &str) -> Option<usize> {
        static NEXT_SETTING: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?-u)[&;, ][A-Za-z_][A-Za-z0-9_ .-]{0,24}=| #| --?[a-z]")
                .expect("the pattern is valid")
        });
        let ends_line = |at: usize| match rest.as_bytes()[at..] {
            [b'\\', next, ..] => b"\"\\/bfnrtu".contains(&next),
            [byte, ..] => {
                b"\"\\\r\n\x1b".contains(&byte)
                    || matches!(byte, b'<' | b']') && self.separator.starts_with('>')
            }
            [] => true,
        };
        let is_spaced = |byte: u8| matches!(byte, b' ' | b'\t' | b'\'');
        let is_setting = (self.telling == Telling::Password || self.is_variable())
            && !self.separator.starts_with(' ')
            && self.begins_line();
        let takes_line = self.telling == Telling::Header || is_setting || self.separator == ">";
        let length = (0..=rest.len())
            .find(|&at| ends_line(at) || !takes_line && is_spaced(rest.as_bytes()[at]))?;
        let value = &rest[..length];
        if self.telling == Telling::Header {
            return Some(value.find('\'').unwrap_or(length));
        }
        let value = &value[..NEXT_SETTING.find(value).map_or(length, |next| next.start())];
        let (first, more) = rest.split_at(value.find(' ').unwrap_or(value.len()));
        // "Mind the token: it expires daily."
        let is_prose = self.separator.contains(':')
            && more.starts_with(' ')
            && first.chars().all(char::is_alphabetic)
            && !is_random(first);
        let is_flag = self.separator.trim().is_empty() && value.starts_with('-');
        let is_other = is_flag || rest.starts_with(['=', '{', '[']) && !is_random(value);
        (!is_other && (is_setting || !is_prose)).then_some(value.trim_end().len())
    }

    /// `None` where there is no need to mask the value.
    fn certainty(&self, value: &str, form: Form) -> Option<Certainty> {
        let is_folder = self.name.to_ascii_lowercase().ends_with("pwd") && value.starts_with('/');
        let is_version =
            is_locator(value) && value.len() <= 16 && self.telling != Telling::Password;
        if is_reference(value) || is_folder || is_version {
            return None;
        }
        let is_variable = self.is_variable()
            || self.name.starts_with('-')
                && (self.separator == "="
                    || !value
                        .trim_end_matches([',', '.', ';', ')'])
                        .chars()
                        .all(char::is_alphabetic));
        let is_expression = self.separator.starts_with(" =") && value.contains(['.', '(']);
        let is_real = || {
            !is_placeholder(value)
                && !is_locator(value)
                && (form != Form::Bare || is_variable || !is_expression && !is_code(value))
                && value.len() > 2
        };
        let is_probable = match self.telling {
            Telling::Hint
                if !is_random(value)
                    || value.contains(char::is_whitespace)
                    || is_locator(value) =>
            {
                return None;
            }
            Telling::Hint => self.is_sure && is_real(),
            // Several words are a label or a sentence, except where a variable is set to them.
            Telling::Password => is_real() && (is_variable || is_random(value) || !is_words(value)),
            Telling::Token | Telling::Header => {
                let last = value.rsplit(' ').next().unwrap_or(value);
                let is_mixed = last.len() >= 8
                    && last.contains(char::is_numeric)
                    && last.contains(char::is_alphabetic);
                is_real()
                    && (is_random(value) || is_mixed && !is_words(value) && !last.contains('.'))
                    || self.telling == Telling::Header && is_random(value)
            }
        };
        Some(if is_probable { Certainty::Probable } else { Certainty::Possible })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Quoted,
    Bare,
    Number,
}

/// Whether a value reads as text for people: several words, or one in another script or with a capital at its start.
fn is_words(value: &str) -> bool {
    let is_label = value.chars().all(char::is_alphabetic)
        && !value.starts_with(|c: char| c.is_ascii_lowercase());
    is_label || value.split(' ').filter(|word| word.chars().all(char::is_alphabetic)).count() >= 2
}
