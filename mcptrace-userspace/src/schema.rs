//! The JSON Schema of a type of arguments. The MCP server offers it with a tool, and the command line makes flags of it.
//!
//! It is in the plain form that every client and model API takes: no references, no unions, and one type for each
//! value. An optional argument is one that may be left out.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value};

pub fn of<T: JsonSchema>() -> Map<String, Value> {
    let settings = SchemaSettings::draft2020_12().with_transform(RecursiveTransform(simplify));
    let settings = settings.with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    let mut members = std::mem::take(schema.ensure_object());
    // These name and describe the Rust type.
    members.retain(|key, _| key != "title" && key != "description");
    members
}

fn simplify(schema: &mut Schema) {
    let Some(members) = schema.as_object_mut() else { return };
    // An optional value.
    if let Some(Value::Array(choices)) = members.shift_remove("anyOf") {
        let present = choices.into_iter().find(|choice| choice["type"] != "null");
        for (key, value) in present.iter().filter_map(Value::as_object).flatten() {
            members.entry(key).or_insert_with(|| value.clone());
        }
    }
    // An enumeration with documented values.
    if let Some(Value::Array(choices)) = members.shift_remove("oneOf") {
        let values = choices.iter().flat_map(|choice| {
            choice["enum"].as_array().into_iter().flatten().chain(choice.get("const")).cloned()
        });
        members.insert("enum".into(), values.collect());
        members.insert("type".into(), "string".into());
    }
    if let Some(Value::Array(types)) = members.get("type") {
        let present = types.iter().find(|name| *name != "null").cloned();
        members.insert("type".into(), present.into());
    }
    if let Some(Value::Array(values)) = members.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    // Formats such as `uint32` are Rust's own, and strict validators refuse them.
    members.retain(|key, _| key != "format" && key != "default");
}
