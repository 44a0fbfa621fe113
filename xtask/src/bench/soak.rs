//! Whether a tracer that is left on keeps growing.

use anyhow::Result;
use mcptrace_tests::{Soak, Usage};

use super::{Bench, Samples, Target};

pub fn run(bench: &mut Bench) -> Result<()> {
    if !bench.wants("ten million messages") {
        return Ok(());
    }
    let (usage, _) = Soak { sessions: 5000, calls: 1000, rotate: "256MiB" }.run();
    // The first quarter fills the tables of connections that have just closed.
    let quarter = usage.len() / 4;
    let mut row = |name, unit, value: fn(&Usage) -> f64| {
        let [early, late] = [quarter, 3 * quarter]
            .map(|start| Samples::new(unit, usage[start..start + quarter].iter().map(value)));
        let row = format!("ten million messages: {name} in the last quarter");
        bench.ratio(&row, &late, ("second quarter", &early), Target::AtMost(1.1));
    };
    row("heap", "MiB", |usage| usage.heap);
    row("kernel maps", "MiB", |usage| usage.maps);
    row("descriptors", "open", |usage| usage.descriptors as f64);
    Ok(())
}
