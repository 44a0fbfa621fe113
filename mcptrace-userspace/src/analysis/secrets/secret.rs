//! One secret in a text.

use std::ops::Range;

pub const MASK: &str = "[masked]";

/// How sure it is that a value is a credential. Everything is masked; only the last two make a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    /// It stands where a credential would, and may as well be code, prose or an example.
    Possible,
    /// It has a telling key, and looks like a real value.
    Probable,
    /// It has the form of a credential.
    Recognised,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Secret {
    pub range: Range<usize>,
    /// Such as `github_token`, or the key that it stood under.
    pub kind: String,
    pub certainty: Certainty,
    /// The secret with its escapes decoded.
    pub value: String,
    /// For a JSON number, the layers of strings around it: its mask needs quotes, escaped to match.
    pub(super) number_depth: Option<u32>,
}

impl Secret {
    pub(super) fn new(text: &str, range: Range<usize>, kind: &str, certainty: Certainty) -> Self {
        let value = text[range.clone()].into();
        Self { range, kind: kind.into(), certainty, value, number_depth: None }
    }
}
