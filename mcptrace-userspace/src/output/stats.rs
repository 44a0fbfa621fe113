//! Statistics, for people.

use std::io::{self, Write};
use std::time::Duration;

use serde_json::Value;

use super::table::Table;
use super::text;
use crate::analysis::stats::Group;

pub fn write(groups: &[Group], out: &mut dyn Write) -> io::Result<()> {
    let Some(first) = groups.first() else {
        return writeln!(
            out,
            "Nothing to count. With no --group-by, only tool calls are counted; try --group-by method."
        );
    };
    let fields = first.group.keys().map(|field| field.to_uppercase());
    let distinct = first.distinct.keys().map(|field| format!(">{}S", field.to_uppercase()));
    let figures = [">COUNT", ">ERRORS", ">UNANSWERED", ">P50", ">P95", ">P99", ">MAX", ">SIZE"];
    let mut table = Table::new(fields.chain(figures.map(String::from)).chain(distinct));
    for group in groups {
        let spread = &group.latency_ms;
        let values = group.group.values().map(cell);
        let counts = [group.count, group.errors, group.unanswered].map(|count| count.to_string());
        let latencies = [spread.p50, spread.p95, spread.p99, spread.max].map(milliseconds);
        let size = text::size(group.size.sum.unwrap_or(0.0) as u64);
        table.row(
            values
                .chain(counts)
                .chain(latencies)
                .chain([size])
                .chain(group.distinct.values().map(cell)),
        );
    }
    table.write(out)
}

fn milliseconds(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| {
        text::duration(Duration::from_nanos((value * 1e6).round() as u64))
    })
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.replace(".000000000Z", "Z"),
        other => other.to_string(),
    }
}
