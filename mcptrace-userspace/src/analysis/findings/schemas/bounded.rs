//! JSON Schema validation of untrusted values against untrusted schemas, in bounded time and memory.
//!
//! A short schema can ask for exponential work through `$ref`. So the work is first estimated, by a walk that gives
//! up when its fuel runs out, and the validator is only given what that walk finished.

use jsonschema::error::ValidationErrorKind;
use jsonschema::{Draft, PatternOptions, ValidationError, Validator};
use serde_json::{Map, Value};

pub const MAX_SCHEMA: usize = 256 << 10;
const MAX_INSTANCE: usize = 4 << 20;
/// Of the walk, which also bounds the validator's recursion.
const MAX_DEPTH: u32 = 96;
/// Of all references together: no chain of them can nest deeper while it is compiled.
const MAX_REFERENCE_DEPTH: usize = 2048;
const MAX_PATTERNS: usize = 256;
const PATTERN_MEMORY: usize = 256 << 10;
const BACKTRACK_LIMIT: usize = 10_000;
/// Each of these keywords can make its siblings be evaluated twice.
const MAX_UNEVALUATED: u32 = 4;

/// Why a value was not validated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unchecked {
    /// The schema is invalid, or refers to something other than a JSON pointer into itself.
    Unusable,
    TooCostly,
}

pub struct Schema {
    root: Value,
    validator: Validator,
    survey: Survey,
    /// The longest value that needs no estimate. Without references or patterns, the work is at most the product of
    /// the two lengths.
    short: usize,
}

/// What a schema holds that makes it costly.
#[derive(Default)]
struct Survey {
    reference_depth: usize,
    patterns: usize,
    unevaluated: u32,
    has_other_references: bool,
}

impl Survey {
    /// It looks at every object, since a reference can make a schema of anything.
    fn add(&mut self, value: &Value, depth: usize) {
        value.as_array().into_iter().flatten().for_each(|item| self.add(item, depth + 1));
        for (key, member) in value.as_object().into_iter().flatten() {
            match (key.as_str(), member) {
                ("$ref", Value::String(target)) if target == "#" || target.starts_with("#/") => {
                    self.reference_depth += depth;
                }
                ("$ref" | "$dynamicRef" | "$recursiveRef", Value::String(_)) => {
                    self.has_other_references = true;
                }
                ("$id", Value::String(_)) if depth > 1 => self.has_other_references = true,
                ("pattern", Value::String(_)) => self.patterns += 1,
                ("patternProperties", Value::Object(patterns)) => self.patterns += patterns.len(),
                ("unevaluatedProperties" | "unevaluatedItems", _) => self.unevaluated += 1,
                _ => {}
            }
            self.add(member, depth + 1);
        }
    }
}

impl Schema {
    pub fn compile(text: &[u8]) -> Result<Self, Unchecked> {
        let mut root: Value = serde_json::from_slice(text).map_err(|_| Unchecked::Unusable)?;
        let mut survey = Survey::default();
        survey.add(&root, 1);
        if survey.has_other_references {
            return Err(Unchecked::Unusable);
        }
        if survey.reference_depth > MAX_REFERENCE_DEPTH
            || survey.patterns > MAX_PATTERNS
            || survey.unevaluated > MAX_UNEVALUATED
        {
            return Err(Unchecked::TooCostly);
        }
        // MCP's default is 2020-12. Many servers write draft 7 without saying so, which the second try takes.
        let declared = root.as_object_mut().and_then(|root| root.remove("$schema"));
        let is_old =
            declared.as_ref().and_then(Value::as_str).is_some_and(|uri| uri.contains("draft-0"));
        let drafts = [Draft::Draft202012, Draft::Draft7];
        let patterns = || {
            PatternOptions::fancy_regex()
                .backtrack_limit(BACKTRACK_LIMIT)
                .size_limit(PATTERN_MEMORY)
                .dfa_size_limit(PATTERN_MEMORY)
        };
        let build = |draft: &Draft| {
            let options = jsonschema::options().with_draft(*draft).should_validate_formats(false);
            options.offline().with_pattern_options(patterns()).build(&root).ok()
        };
        let validator = drafts[usize::from(is_old)..].iter().find_map(build);
        let is_plain = survey.reference_depth + survey.patterns == 0 && survey.unevaluated == 0;
        let short = if is_plain { (1 << 20) / text.len() } else { 0 };
        Ok(Self { validator: validator.ok_or(Unchecked::Unusable)?, root, survey, short })
    }

    /// About the bytes that its compiled patterns can take.
    pub fn pattern_memory(&self) -> usize {
        self.survey.patterns * PATTERN_MEMORY / 4
    }

    /// Gives the first mismatch to `describe`. `None` if the JSON text is valid.
    pub fn mismatch<T>(
        &self,
        text: &[u8],
        describe: impl FnOnce(&ValidationError) -> T,
    ) -> Result<Option<T>, Unchecked> {
        if text.len() > MAX_INSTANCE {
            return Err(Unchecked::TooCostly);
        }
        let instance: Value = serde_json::from_slice(text).map_err(|_| Unchecked::Unusable)?;
        let fuel = (50_000 + 64 * text.len()) >> self.survey.unevaluated;
        let mut walk = Walk { root: &self.root, fuel };
        if text.len() > self.short && walk.visit(&self.root, &instance, 0).is_none() {
            return Err(Unchecked::TooCostly);
        }
        if self.validator.is_valid(&instance) {
            return Ok(None);
        }
        let Err(error) = self.validator.validate(&instance) else { return Ok(None) };
        match error.kind() {
            ValidationErrorKind::BacktrackLimitExceeded { .. } => Err(Unchecked::TooCostly),
            _ => Ok(Some(describe(&error))),
        }
    }
}

/// Visits every pair of a schema and a value that a validator could, with no short cuts.
struct Walk<'a> {
    root: &'a Value,
    fuel: usize,
}

impl Walk<'_> {
    fn burn(&mut self, amount: usize) -> Option<()> {
        self.fuel = self.fuel.checked_sub(amount)?;
        Some(())
    }

    /// Pays for reading a whole value, as a comparison or a copy does.
    fn read(&mut self, value: &Value) -> Option<()> {
        self.burn(1 + value.as_str().map_or(0, |text| text.len() / 16))?;
        children(value).try_for_each(|child| self.read(child))
    }

    fn visit(&mut self, schema: &Value, instance: &Value, depth: u32) -> Option<()> {
        self.burn(1)?;
        let Some(keywords) = schema.as_object() else { return Some(()) };
        (depth < MAX_DEPTH).then_some(())?;
        self.burn(keywords.len())?;
        keywords
            .iter()
            .try_for_each(|(keyword, argument)| self.apply(keyword, argument, instance, depth + 1))
    }

    fn apply(
        &mut self,
        keyword: &str,
        argument: &Value,
        instance: &Value,
        depth: u32,
    ) -> Option<()> {
        let members = || instance.as_object().into_iter().flat_map(Map::values);
        let items = || instance.as_array().into_iter().flatten();
        match keyword {
            "$ref" => {
                let pointer = argument.as_str().and_then(|target| target.strip_prefix('#'));
                let pointer = percent_encoding::percent_decode_str(pointer?).decode_utf8().ok()?;
                self.burn(pointer.len() / 16)?;
                self.visit(self.root.pointer(&pointer)?, instance, depth)
            }
            "not" | "if" | "then" | "else" => self.visit(argument, instance, depth),
            // The error of each alternative that fails keeps a copy of the value.
            "allOf" | "anyOf" | "oneOf" | "dependentSchemas" | "dependencies" => children(argument)
                .try_for_each(|branch| {
                    self.read(instance).and(self.visit(branch, instance, depth))
                }),
            "properties" => {
                instance.as_object().into_iter().flatten().try_for_each(|(name, value)| {
                    self.visit(argument.get(name).unwrap_or(&Value::Null), value, depth)
                })
            }
            "additionalProperties" | "unevaluatedProperties" => {
                members().try_for_each(|value| self.visit(argument, value, depth))
            }
            "patternProperties" => children(argument).try_for_each(|schema| {
                members().try_for_each(|value| self.burn(64).and(self.visit(schema, value, depth)))
            }),
            "propertyNames" => instance
                .as_object()
                .into_iter()
                .flat_map(Map::keys)
                .try_for_each(|name| self.visit(argument, &name.as_str().into(), depth)),
            "items" | "prefixItems" if argument.is_array() => children(argument)
                .zip(items())
                .try_for_each(|(schema, item)| self.visit(schema, item, depth)),
            "items" | "additionalItems" | "unevaluatedItems" | "contains" => {
                items().try_for_each(|item| self.visit(argument, item, depth))
            }
            "enum" | "const" | "required" | "dependentRequired" => self.read(argument),
            "pattern" => self.burn(64).and(self.read(instance)),
            "uniqueItems" | "minLength" | "maxLength" => self.read(instance),
            _ => Some(()),
        }
    }
}

/// The elements of an array, or the values of an object.
pub fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let members = value.as_object().into_iter().flat_map(Map::values);
    value.as_array().into_iter().flatten().chain(members)
}
