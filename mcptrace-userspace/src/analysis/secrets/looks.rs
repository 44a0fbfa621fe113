//! Tells a value that was generated or chosen as a credential from a name, a placeholder or a piece of code.

use std::sync::LazyLock;

use regex::Regex;

/// Whether a text has a run of 12 letters and digits or more that does not read as words.
pub fn is_random(text: &str) -> bool {
    let class =
        |byte: u8| u8::from(byte.is_ascii_lowercase()) + 2 * u8::from(byte.is_ascii_digit());
    let is_random_run = |run: &str| {
        // A capital before lower case begins a word, so it is not counted as a change.
        let changes = run.as_bytes().array_windows().filter(|&&[a, b]| {
            class(a) != class(b) && !(a.is_ascii_uppercase() && b.is_ascii_lowercase())
        });
        let digits = run.bytes().filter(u8::is_ascii_digit).count();
        let capitals = run.bytes().filter(u8::is_ascii_uppercase).count();
        let is_mixed = digits >= 2 || capitals * 10 >= run.len() * 3;
        run.len() >= 12 && is_mixed && changes.count() * 8 >= run.len()
    };
    text.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random_run) || is_uuid(text)
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

/// Whether a value stands for nothing, or for a secret that is kept elsewhere. There is no need to mask it.
pub fn is_reference(value: &str) -> bool {
    matches!(
        value,
        super::secret::MASK | "string" | "null" | "true" | "false" | "None" | "undefined"
    ) || value.starts_with("${") && value.ends_with('}')
        || value.starts_with('<') && value.ends_with('>')
        || value.bytes().all(|byte| byte == b'*')
}

/// Whether a value is what documents and templates write in place of a secret.
pub fn is_placeholder(value: &str) -> bool {
    static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
        let patterns = [
            r"^(?:[$%]\{?[a-z_(]|%s|#?\{|\[[a-z ]+\]$)",
            r"\.\.\.|…|\*\*\*|xxx",
            r"^[a-z _.:-]*(?:your|example|placeholder|change.?me|redacted|dummy|replace|pass|secret|token|key)[a-z _.:!?-]*$",
            r"^(?:pwd|required|optional|include|omit|same-origin|hidden|none|todo|yes|no|on|off)$",
        ];
        Regex::new(&format!("(?i){}", patterns.join("|"))).expect("the patterns are valid")
    });
    is_reference(value) || PLACEHOLDER.is_match(value) && !is_random(value)
}

/// Whether a value is a version or a range of them, a path, or a URL.
pub fn is_locator(value: &str) -> bool {
    static LOCATOR: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?-u)^(?:[~^<>=v ]*[0-9]+\.[0-9x]+(?:\.|$)|[~.]*/[a-z._-]+(?:/|$)|[A-Z]:\\|[a-z]+://|arn:|workspace:)")
            .expect("the pattern is valid")
    });
    LOCATOR.is_match(value)
}

/// Whether a value with no quotes is a name or an expression, such as `self.password` or `read(path)`.
pub fn is_code(value: &str) -> bool {
    let value = value.trim_end_matches([',', ';', ')', ':']);
    let name = value.split(['(', '[', '<', ' ']).next().unwrap_or_default();
    let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "_.:&*$?!".contains(c));
    let has_structure = name.len() < value.len() || name.contains(['.', '_']);
    is_name && !is_random(name) && (has_structure || !name.contains(char::is_numeric))
}
