//! What the name of a key, a variable or a flag says about its value.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Telling {
    /// A person chose the value, so it may be short and may have spaces.
    Password,
    /// A token or a key, which is generated.
    Token,
    /// An HTTP header whose value runs to the end of its line.
    Header,
    /// The name only hints, so a value is masked only if it looks random.
    Hint,
}

/// A regular expression for the words that a telling name has.
pub const WORDS: &str = "pass|pwd|secret|token|auth|cookie|cred|key|sig|session";

/// Tokens that keep a place in a list or a job, or belong to a language model, and open nothing.
const HARMLESS_TOKENS: &str = "progress page nextpage next continuation pagination cancel cancellation sync resume \
    resumption eos bos pad unk sep cls mask stop";
/// Keys that lock something.
const SECRET_KEYS: &str =
    "api secret access private account signing encryption master license app auth subscription";
const HARMLESS_KEYS: &str =
    "public pub publishable cache idempotency primary foreign partition sort row object";
/// Last words which show that the value only describes a secret.
const DESCRIBING: &str = "id ids name type file path dir url uri endpoint arn ref env method algorithm sha256 fingerprint";

fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

/// Splits `dbPassword`, `DB_PASSWORD` and `db-password` alike, in lower case and with no digits at their ends.
fn words(name: &str) -> Vec<String> {
    let parts = name.as_bytes().chunk_by(|a, b| {
        a.is_ascii_alphanumeric()
            && b.is_ascii_alphanumeric()
            && !(a.is_ascii_lowercase() && b.is_ascii_uppercase())
    });
    let word = |part| {
        String::from_utf8_lossy(part)
            .trim_end_matches(|c: char| !c.is_alphabetic())
            .to_ascii_lowercase()
    };
    parts.map(word).filter(|word| !word.is_empty()).collect()
}

/// What one word says, after the word before it.
fn of_word(before: &str, word: &str) -> Option<Telling> {
    let ends = |ends: &[&str]| ends.iter().any(|end| word.ends_with(end));
    // `apikey` is `api key`.
    let qualifier =
        |noun| word.strip_suffix(noun).map(|start| if start.is_empty() { before } else { start });
    if matches!(word, "pass" | "dbpass" | "passwords")
        || ends(&["password", "passwd", "passphrase", "passcode", "pwd"])
    {
        Some(Telling::Password)
    } else if ends(&["authorization", "cookie"]) {
        Some(Telling::Header)
    } else if let Some(kind) = qualifier("token") {
        (!is_among(HARMLESS_TOKENS, kind)).then_some(Telling::Token)
    } else if let Some(kind) = qualifier("key").or(qualifier("keys")) {
        let is_secret = SECRET_KEYS.split_whitespace().any(|listed| kind.ends_with(listed));
        (!is_among(HARMLESS_KEYS, kind)).then_some(if is_secret {
            Telling::Token
        } else {
            Telling::Hint
        })
    } else if ends(&["secret", "credential", "credentials"]) {
        Some(Telling::Token)
    } else {
        is_among("auth sig signature creds secrets tokens session sessionid", word)
            .then_some(Telling::Hint)
    }
}

/// What a name says, and whether a random value under it is probably a credential.
pub fn classify(name: &str) -> Option<(Telling, bool)> {
    let words = words(name);
    let last = words.last().filter(|last| !is_among(DESCRIBING, last))?;
    let mut tellings = words.iter().enumerate().map(|(index, word)| {
        of_word(index.checked_sub(1).map_or("", |before| &words[before]), word)
    });
    let of_last = tellings.next_back()?;
    // In `SECRET_KEY_BASE` and `PASSWORD_PROD` the telling word is not the last.
    let is_telling_within = tellings.any(|telling| telling.is_some_and(|it| it != Telling::Hint));
    match of_last {
        Some(Telling::Hint) | None if is_telling_within => Some((Telling::Hint, true)),
        Some(Telling::Hint) => {
            let is_variable = words.len() > 1 && !name.contains(char::is_lowercase);
            Some((Telling::Hint, is_variable || last == "sig" || last == "auth"))
        }
        telling => telling.map(|telling| (telling, true)),
    }
}
