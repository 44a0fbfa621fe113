//! Forks, relays and gateways on pipes. A whole session of the workload has nine messages.

use mcptrace_tests::{Trace, Tracer, of_type};

use crate::{assert_healthy, shape, sizes, tool_calls};

#[track_caller]
fn trace(words: &[&str], expected: &[usize]) -> Trace {
    let trace = Tracer::launch(&shape(words), &["--no-tls"]).wait();
    assert_eq!(trace.run.status, 0, "{}", trace.run.stderr);
    assert_eq!(sizes(&trace.records), expected, "{words:?}\n{}", trace.run.stderr);
    assert_healthy(&trace);
    trace
}

fn hops(trace: &Trace) -> Vec<usize> {
    let messages = of_type(&trace.records, "message");
    messages.iter().map(|message| message["hops"].as_array().map_or(0, Vec::len)).collect()
}

#[test]
fn whoever_writes_to_a_servers_output_speaks_for_it() {
    for server in ["forking", "reexecuting", "shell"] {
        trace(&["client", server], &[9]);
    }
}

#[test]
fn a_nested_server_with_the_same_handshake_has_its_own_session() {
    assert_eq!(hops(&trace(&["client", "nested"], &[9, 9])), [0; 18]);
}

#[test]
fn a_gateway_has_a_session_on_each_side_and_its_calls_count_once() {
    let trace = trace(&["client", "gateway"], &[9, 5, 7]);
    assert_eq!(hops(&trace), [0; 21]);
    assert_eq!(tool_calls(&trace), 3);
}

#[test]
fn relays_give_one_record_with_hops() {
    assert_eq!(hops(&trace(&["client", "passing"], &[9])), [1; 9]);
    assert_eq!(hops(&trace(&["piped-client", r#"cat | "$@" | tee /dev/stderr"#], &[9])), [1; 9]);
}

#[test]
fn a_relay_that_answers_is_an_end() {
    assert_eq!(hops(&trace(&["client", "turning"], &[9, 7])), [0; 16]);
}

#[test]
fn a_relay_that_answers_only_later_is_parted_then() {
    // The handshake and the first call have been written with their hop by the time that it answers the second.
    let trace = trace(&["slow-client", "turning"], &[9, 2]);
    assert_eq!(hops(&trace), [1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0]);
    assert_eq!(of_type(&trace.records, "session").last().unwrap()["split_from"], "s1");
}

#[test]
fn what_a_filter_rewrites_is_kept_in_both_versions() {
    let trace = trace(&["piped-client", r#"sed -u 's/"n":/"m":/' | "$@""#], &[9, 3]);
    assert_eq!(tool_calls(&trace), 3);
}
