//! Traffic that is not MCP costs MCP nothing.

use mcptrace_tests::{Tracer, heap, of_type};

use crate::{assert_healthy, shape, sizes};

#[test]
fn a_flood_through_a_childs_pipe_costs_no_message_and_little_memory() {
    // The flood alone would fill this ring many times over.
    let mut tracer =
        Tracer::launch(&shape(&["flood"]), &["--no-tls", "--quiet", "--ring-size", "8MiB"]);
    let mut peak = 0f64;
    let calls: usize = tracer.process.wait_for("the flood to end", |tracer| {
        peak = peak.max(heap(tracer.pid()).unwrap_or(0.0));
        tracer.stdout().strip_prefix("calls ")?.strip_suffix('\n')?.parse().ok()
    });
    let trace = tracer.wait();
    assert_eq!(sizes(&trace.records), [3 + 2 * calls]);
    assert_healthy(&trace);
    assert_eq!(trace.records.last().unwrap()["counts"]["muted_streams"], 1);
    assert!(peak < 64.0, "{peak} MiB");
}

#[test]
fn a_connection_that_carried_a_download_is_read_again_at_its_next_request() {
    let trace = Tracer::launch(&shape(&["after_bulk"]), &["--no-tls"]).wait();
    assert_eq!(sizes(&trace.records), [2], "{}", trace.run.stderr);
    assert_eq!(trace.records.last().unwrap()["counts"]["muted_streams"], 1);
    assert!(of_type(&trace.records, "noise").is_empty());
}
