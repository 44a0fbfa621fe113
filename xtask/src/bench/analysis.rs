//! The rows for `analysis`: statistics against jq, and how time and memory grow with the input.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use mcptrace_tests::{Synthetic, binary, cmd};

use super::{Bench, Target, interleave, peak_heap, time};

const MILLION: u64 = 1_000_000;

/// The calls of each tool. It streams, and leaves out the pairing and the percentiles that `stats` also does.
const JQ_BY_TOOL: &str = r#"reduce (inputs | select(.method == "tools/call") | .raw | fromjson | .params.name) as $tool ({}; .[$tool] += 1)"#;

fn evidence(folder: &Path, messages: u64) -> PathBuf {
    let path = folder.join(format!("{messages}.jsonl"));
    if !path.exists() {
        let mut file = Synthetic::create(&path);
        file.busy_day(messages / 2);
        file.seal();
    }
    path
}

fn stats(evidence: &Path) -> Command {
    cmd!(binary(), "stats", evidence, "--group-by", "tool", "--json")
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let evidence = |messages| evidence(folder.path(), messages);

    let row = "stats on a million messages";
    if bench.wants(row) {
        let path = evidence(MILLION);
        let mut jq = cmd!("jq", "-n", JQ_BY_TOOL, path);
        let [ours, jq] =
            interleave(3, "s", [&mut || time(&mut stats(&path)), &mut || time(&mut jq)])?;
        bench.ratio(row, &ours, ("jq", &jq), Target::AtMost(0.2));
        bench.value(&format!("{row}, heap"), &peak_heap(&mut stats(&path))?, Target::AtMost(200.0));
    }

    let row = "stats on ten million messages";
    if bench.wants(row) {
        let (large, small) = (evidence(10 * MILLION), evidence(MILLION));
        let [ten, one] = interleave(
            2,
            "s",
            [&mut || time(&mut stats(&large)), &mut || time(&mut stats(&small))],
        )?;
        bench.ratio(row, &ten, ("a million", &one), Target::AtMost(11.0));
        let (ten, one) = (peak_heap(&mut stats(&large))?, peak_heap(&mut stats(&small))?);
        bench.ratio(&format!("{row}, heap"), &ten, ("a million", &one), Target::AtMost(1.5));
    }

    for command in ["show", "check"] {
        let row = format!("{command} on a million messages");
        if bench.wants(&row) {
            let path = evidence(MILLION);
            let mut subject = cmd!(binary(), command, path);
            let [ours, stats] =
                interleave(3, "s", [&mut || time(&mut subject), &mut || time(&mut stats(&path))])?;
            bench.ratio(&row, &ours, ("stats", &stats), Target::None);
        }
    }
    Ok(())
}
