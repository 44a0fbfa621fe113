//! Real agents probe for tools and fail to reach their makers. Only their broken servers may be reported.

use mcptrace_tests::{Agent, AgentRun};

use crate::*;

#[test]
fn a_real_agents_broken_servers_are_its_only_causes() {
    let server = paths::workload("lifecycle/serve.py");
    let broken = json!({
        "notes": {"command": "absent-notes", "args": [], "env": {}},
        "weather": {"command": PYTHON, "args": [server, "raises", "WEATHER_TOKEN"], "env": {}},
    });
    let broken = broken.to_string();
    for agent in [Agent::Gemini, Agent::Opencode] {
        let run =
            AgentRun::new(agent, &["--calls", "1", "--transports", "stdio", "--servers", &broken]);
        assert_schema(&run.trace(&["--no-tls"]));
        let ours = ["spawn_failed", "server_crashed", "connection_failed", "server_orphaned"];
        let all = findings(&run.evidence());
        let found = all.iter().filter(|finding| ours.iter().any(|rule| finding["rule"] == *rule));
        let mut found: Vec<_> =
            found.map(|it| format!("{} {}", it["rule"], it["server"])).collect();
        found.sort();
        found.dedup();
        assert_eq!(
            found,
            [r#""server_crashed" "serve.py""#, r#""spawn_failed" "notes""#],
            "{all:#?}"
        );
    }
}
