//! A capture's events can be recorded, and run through the engine again with no kernel.

use mcptrace_tests::{Tracer, mcptrace, of_type};

use crate::{shape, sizes};

#[test]
fn replayed_events_give_the_same_messages() {
    let folder = tempfile::tempdir().unwrap();
    let events = folder.path().join("events");
    let mut workload = shape(&["client", "gateway"]);
    workload.env("MCPTRACE_RECORD_EVENTS", &events).env("MCPTRACE_LOG", "mcptrace=debug");
    let trace = Tracer::launch(&workload, &["--no-tls"]).wait();
    assert!(trace.run.stderr.contains("is MCP, and is named s3"), "{}", trace.run.stderr);

    let replayed = mcptrace!("replay-events", events).ok().records();
    assert_eq!(sizes(&replayed), [9, 5, 7]);
    let unnumbered = |records| -> Vec<_> {
        let mut messages: Vec<_> = of_type(records, "message").into_iter().cloned().collect();
        messages.iter_mut().for_each(|message| message["seq"] = 0.into());
        messages
    };
    assert_eq!(unnumbered(&replayed), unnumbered(&trace.records));
    assert!(mcptrace!("replay-events", trace.path).exits(2).stderr.contains("line 1"));
}
