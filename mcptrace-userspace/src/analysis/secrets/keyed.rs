//! Secrets that only their key gives away, such as a short password.

use std::sync::LazyLock;

use regex::Regex;

use super::escapes::until_quote;
use super::{MASK, Secret};

const KEYS: &str = r"pass(?:word|wd|phrase|code)?|pwd|secret|token|authorization|cookie|credentials?|(?:api|secret|access|private|account|signing|encryption|master|license)[_-]?key";

/// A telling key, and what can stand between a key and its value: in JSON, YAML, a URL, a header or a shell; in a
/// `{"name":…,"value":…}` pair; or after a flag.
static KEY: LazyLock<Regex> = LazyLock::new(|| {
    let separator = r#"["']?[ \t]*[:=][ \t]*|"\s*:\s*|"\s*,\s*"value"\s*:\s*|"\s*,\s*| "#;
    Regex::new(&format!("(?i-u)(?:{KEYS})(?:{separator})")).expect("the pattern is valid")
});

/// Tokens that keep a place in a list or a job, and open nothing.
const CURSORS: &[&str] = &["progress", "page", "next", "continuation", "cancel", "sync", "resum"];

/// Whether a word is a flag, such as `--api-key`, whose value is a secret.
pub fn is_flag(word: &str) -> bool {
    word.starts_with('-') && !word.contains('=') && !find(&format!("{word} x1"), 0).is_empty()
}

pub fn find(text: &str, depth: u32) -> Vec<Secret> {
    let (mut found, mut at) = (Vec::new(), 0);
    while let Some(key) = KEY.find_at(text, at) {
        let secret = value_of(text, key.range(), depth);
        at = secret.as_ref().map_or(key.end(), |secret| secret.range.end);
        found.extend(secret);
    }
    found
}

/// The secret after a match of [`KEY`], if it is one.
fn value_of(text: &str, key: std::ops::Range<usize>, depth: u32) -> Option<Secret> {
    let in_name = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
    let before = text[..key.start].bytes().rev().take(40).take_while(in_name).count();
    let name_end = key.start + text[key.clone()].bytes().take_while(in_name).count();
    let (name, separator) = (&text[key.start - before..name_end], &text[name_end..key.end]);
    let rest = &text[key.end..];
    let quoted_key = separator.starts_with('"');
    if !separator.contains([':', '=']) && !name.starts_with("--") {
        return None;
    }
    let name = name.trim_start_matches('-').to_ascii_lowercase();
    let (range, is_number) = match *rest.as_bytes().first()? {
        // In `"enter a password: ",` the quote ends a string, and begins no value.
        b'"' if !quoted_key && rest[1..].trim_start().starts_with([',', ':', '}', ']']) => {
            return None;
        }
        quote @ (b'"' | b'\'') => (1..1 + until_quote(&rest[1..], quote), false),
        _ if quoted_key => {
            let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
            let whole = !rest[digits..].starts_with(['.', 'e', 'E']);
            (whole && name.contains("pass")).then_some((0..digits, true))?
        }
        _ => (0..bare_length(&name, separator, rest)?, false),
    };
    let range = key.end + range.start..key.end + range.end;
    is_secret(&name, &text[range.clone()]).then(|| Secret {
        number_depth: is_number.then_some(depth),
        ..Secret::new(text, range, &name, false)
    })
}

/// The length of a value with no quotes. `None` for prose, as in "the token: it expires daily".
fn bare_length(name: &str, separator: &str, rest: &str) -> Option<usize> {
    let until = |ends: &[char]| rest.char_indices().take(4096).find(|(_, c)| ends.contains(c));
    let length = |ends| until(ends).map_or(rest.floor_char_boundary(4096), |(at, _)| at);
    if name.ends_with("authorization") || name.ends_with("cookie") {
        return Some(length(&['"', '\'', '\\', '\r', '\n']));
    }
    let word = length(&['"', '\'', '\\', '\r', '\n', ' ', '\t', '&']);
    let prose = separator.contains(':')
        && rest[word..].starts_with(' ')
        && rest[..word].chars().all(char::is_alphabetic);
    (!prose && !rest.starts_with(['=', '-', '{', '['])).then_some(word)
}

fn is_secret(name: &str, value: &str) -> bool {
    let telling = match name {
        _ if name.ends_with("token") => !CURSORS.iter().any(|cursor| name.contains(cursor)),
        _ if name.ends_with("pwd") => !value.starts_with('/'),
        _ if name.ends_with("pass") => {
            name == "pass" || name.ends_with("_pass") || name.ends_with("-pass")
        }
        _ => true,
    };
    let placeholder = matches!(value, MASK | "string" | "null" | "true" | "false" | "None")
        || value.starts_with("${") && value.ends_with('}')
        || value.starts_with('<') && value.ends_with('>')
        || value.bytes().all(|byte| byte == b'*');
    telling && !placeholder
}
