//! A step of the system's clock, in a guest.

use mcptrace_tests::{Kernel, Machine, assert_schema, mcptrace, of_type, read_records};

/// The server sets the clock ten years ahead between its request and its reply.
const SCRIPT: &str = r#"
echo '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"wait"}}' |
mcptrace live --no-tls -q -o /tmp/live.jsonl -- sh -c '
    read -r request; date -s @$(($(date +%s) + 315360000)) >/dev/null
    until grep -q "\"clock\"" /tmp/live.jsonl; do sleep 0.2; done
    echo "{\"jsonrpc\":\"2.0\",\"id\":1,\"result\":{\"content\":[]}}"' | cat"#;

#[test]
fn a_step_is_recorded_and_later_times_follow_it_and_latencies_do_not() {
    let (guest, folder) = (Machine::new(Kernel::V6_12).boot(), tempfile::tempdir().unwrap());
    let path = folder.path().join("live.jsonl");
    guest.run(SCRIPT).ok();
    guest.fetch("/tmp/live.jsonl", &path);
    let records = read_records(&path);
    assert_schema(&records);

    let [step] = of_type(&records, "clock")[..] else { panic!("{records:?}") };
    assert!((step["step_ns"].as_i64().unwrap() / 1_000_000_000 - 315_360_000).abs() < 10, "{step}");
    let year =
        |record: &serde_json::Value| record["time"].as_str().unwrap()[..4].parse::<i32>().unwrap();
    let [request, reply] = of_type(&records, "message")[..] else { panic!("{records:?}") };
    assert!((9..=10).contains(&(year(reply) - year(request))), "{request} {reply}");
    let stats = mcptrace!("stats", path, "--json").ok().json();
    assert!(stats["data"][0]["latency_ms"]["max"].as_f64().unwrap() < 120_000.0, "{stats}");
}
