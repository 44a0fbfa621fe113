//! A small language for the shapes of JSON values, and the check of a text against it.
//!
//! A general JSON Schema validator would have to build each message, and could only say that a content block matches
//! none of five alternatives. This reads the text in place, and names the member.

use crate::analysis::findings::seen::Revision;
use crate::protocol::json;

#[derive(Clone, Copy)]
pub enum Shape {
    Any,
    Text,
    Base64,
    Boolean,
    Integer,
    /// An integer that is not negative.
    Count,
    Number,
    /// A number from 0 to 1.
    Fraction,
    /// A string or an integer.
    Id,
    /// One of these strings.
    Word(&'static [&'static str]),
    Nullable(&'static Shape),
    List(&'static Shape),
    OneOrList(&'static Shape),
    /// An object whose members all have one shape.
    Map(&'static Shape),
    /// An object with the members of all these groups. It may have others.
    Object(&'static [&'static [Member]]),
    /// An object whose `type` chooses its shape.
    Tagged(&'static [Variant]),
    /// The first shape for an object with this member, and the second for any other value.
    With(&'static str, &'static Shape, &'static Shape),
}

pub struct Variant {
    pub tag: &'static str,
    pub since: Revision,
    pub shape: Shape,
}

pub struct Member {
    name: &'static str,
    shape: Shape,
    /// The first revision in which it is required.
    required: Revision,
    /// The first revision in which it may be anything.
    until: Revision,
}

pub const FIRST: Revision = Revision(0);
const NEVER: Revision = Revision(u32::MAX);

pub const fn required(name: &'static str, shape: Shape) -> Member {
    Member { name, shape, required: FIRST, until: NEVER }
}

/// Its shape is checked in revisions from before it was defined too, as the official SDKs do.
pub const fn optional(name: &'static str, shape: Shape) -> Member {
    Member { name, shape, required: NEVER, until: NEVER }
}

impl Member {
    pub const fn required_since(self, revision: Revision) -> Self {
        Self { required: revision, ..self }
    }

    pub const fn until(self, revision: Revision) -> Self {
        Self { until: revision, ..self }
    }

    /// Where the revision is unknown, only what holds in all of them is checked.
    fn applies(&self, revision: Option<Revision>) -> bool {
        revision.map_or(self.until == NEVER, |revision| revision < self.until)
    }

    fn is_required(&self, revision: Option<Revision>) -> bool {
        self.applies(revision) && revision.unwrap_or(FIRST) >= self.required
    }
}

#[derive(Debug, PartialEq)]
pub enum Problem<'a> {
    Missing,
    /// An optional member is `null`, where it must be left out.
    Null,
    Mismatch {
        found: &'a [u8],
        expected: String,
    },
    /// A `type` that only a later revision defines.
    TooNew {
        found: &'a [u8],
        since: Revision,
    },
    /// A member that JSON-RPC does not allow here.
    Unexpected,
}

#[derive(Debug, PartialEq)]
pub struct Violation<'a> {
    /// Such as `.result.content[0].type`.
    pub path: String,
    pub problem: Problem<'a>,
}

impl<'a> Violation<'a> {
    pub fn new(problem: Problem<'a>) -> Box<Self> {
        Box::new(Self { path: String::new(), problem })
    }

    pub fn within(mut self: Box<Self>, member: &str) -> Box<Self> {
        self.path.insert_str(0, &format!(".{member}"));
        self
    }
}

pub type Verdict<'a> = Result<(), Box<Violation<'a>>>;

impl Shape {
    /// Finds the first violation in the text of a JSON value. Shapes are finite, so the recursion is too.
    pub fn check<'a>(&self, value: &'a [u8], revision: Option<Revision>) -> Verdict<'a> {
        let number = || str::from_utf8(value).ok()?.parse::<f64>().ok();
        let is_integer =
            || value.iter().all(u8::is_ascii_digit) || number().is_some_and(|n| n.fract() == 0.0);
        let fits = match (*self, value.first().unwrap_or(&0)) {
            (Self::Any, _) | (Self::Nullable(_), b'n') | (Self::Boolean, b't' | b'f') => true,
            (Self::Text | Self::Id, b'"') | (Self::Number, b'-' | b'0'..=b'9') => true,
            (Self::Base64, b'"') => is_base64(value),
            (Self::Integer | Self::Id, b'-' | b'0'..=b'9') | (Self::Count, b'0'..=b'9') => {
                is_integer()
            }
            (Self::Fraction, _) => number().is_some_and(|n| (0.0..=1.0).contains(&n)),
            (Self::Word(words), b'"') => words.iter().any(|word| json::is_string(value, word)),
            (Self::List(item) | Self::OneOrList(item), b'[') => {
                return json::elements(value).enumerate().try_for_each(|(index, element)| {
                    item.check(element, revision).map_err(|mut violation| {
                        violation.path.insert_str(0, &format!("[{index}]"));
                        violation
                    })
                });
            }
            (Self::Nullable(shape) | Self::OneOrList(shape), _) => {
                return shape.check(value, revision);
            }
            (Self::Map(Self::Any), b'{') => true,
            (Self::Map(item), b'{') => {
                return json::members(value).try_for_each(|(key, member)| {
                    let name = || json::string(key).unwrap_or_default();
                    item.check(member, revision).map_err(|violation| violation.within(&name()))
                });
            }
            (Self::Object(groups), b'{') => return check_object(groups, value, revision),
            (Self::Tagged(variants), b'{') => return check_tagged(variants, value, revision),
            (Self::With(name, with, without), _) => {
                let has = json::get(value, &[name]).is_some_and(|member| member != b"null");
                return if has { with } else { without }.check(value, revision);
            }
            _ => false,
        };
        if fits {
            return Ok(());
        }
        Err(Violation::new(Problem::Mismatch { found: value, expected: self.describe() }))
    }

    fn describe(&self) -> String {
        match self {
            Self::Any => "any value",
            Self::Text => "a string",
            Self::Base64 => "a string of bare Base64",
            Self::Boolean => "true or false",
            Self::Integer => "an integer",
            Self::Count => "an integer that is not negative",
            Self::Number => "a number",
            Self::Fraction => "a number from 0 to 1",
            Self::Id => "a string or an integer",
            Self::Word(words) => return one_of(words.iter().copied()),
            Self::List(_) => "an array",
            _ => "an object",
        }
        .into()
    }
}

fn one_of<'a>(words: impl Iterator<Item = &'a str>) -> String {
    let words: Vec<_> = words.map(|word| format!("\"{word}\"")).collect();
    match &words[..] {
        [only] => only.clone(),
        _ => format!("one of {}", words.join(", ")),
    }
}

/// As `atob` judges it, which is the TypeScript SDK's test: white space is allowed, and padding is optional.
fn is_base64(token: &[u8]) -> bool {
    let text = json::string(token).unwrap_or_default();
    let is_allowed = |byte: u8| {
        byte.is_ascii_alphanumeric() | (byte == b'+') | (byte == b'/') | byte.is_ascii_whitespace()
    };
    // A fold has no early exit, so it is vectorised; an image is megabytes.
    text.trim_end().trim_end_matches('=').bytes().fold(true, |all, byte| all & is_allowed(byte))
}

fn check_object<'a>(
    groups: &'static [&'static [Member]],
    object: &'a [u8],
    revision: Option<Revision>,
) -> Verdict<'a> {
    let known = || groups.iter().copied().flatten().enumerate();
    let mut present = 0u32;
    for (key, value) in json::members(object) {
        let found = known()
            .find(|(_, member)| json::is_string(key, member.name) && member.applies(revision));
        let Some((index, member)) = found else { continue };
        present |= 1 << index;
        member.shape.check(value, revision).map_err(|mut violation| {
            if value == b"null" && !member.is_required(revision) {
                violation.problem = Problem::Null;
            }
            violation.within(member.name)
        })?;
    }
    match known().find(|(index, member)| present >> index & 1 == 0 && member.is_required(revision))
    {
        Some((_, member)) => Err(Violation::new(Problem::Missing).within(member.name)),
        None => Ok(()),
    }
}

fn check_tagged<'a>(
    variants: &'static [Variant],
    object: &'a [u8],
    revision: Option<Revision>,
) -> Verdict<'a> {
    let defined = |variant: &&Variant| revision.is_none_or(|revision| revision >= variant.since);
    let tag = json::members(object).find(|(key, _)| json::is_string(key, "type"));
    let problem = match tag {
        None => Problem::Missing,
        Some((_, found)) => {
            match variants.iter().find(|variant| json::is_string(found, variant.tag)) {
                Some(variant) if defined(&variant) => return variant.shape.check(object, revision),
                Some(variant) => Problem::TooNew { found, since: variant.since },
                None => {
                    let tags = variants.iter().filter(defined).map(|variant| variant.tag);
                    Problem::Mismatch { found, expected: one_of(tags) }
                }
            }
        }
    };
    Err(Violation::new(problem).within("type"))
}
