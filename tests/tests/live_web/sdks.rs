//! Real clients and servers over every HTTP transport, against the server's own log.

use mcptrace_tests::{Http, Replies, Sdk, Tracer, of_type};

use crate::{assert_exact, set, values};

const LARGE: usize = 10 << 20;

/// Three tracers watch one session: on the client, on the server, and on both. With `late`, they attach once a
/// legacy client has opened its stream.
fn traced_at_each_end(http: Http, late: bool) {
    let server = http.start();
    let mut client = server.client(http.sdk, 16, LARGE);
    if late {
        client.connect();
    }
    let (client_pid, server_pid) = (client.pid(), server.pid());
    let targets = [vec![client_pid], vec![server_pid], vec![client_pid, server_pid]];
    let tracers = targets.map(|pids| (Tracer::attach(&pids, &[]), pids));
    client.run();
    client.finish();
    let truth = server.truth();
    assert!(truth.to_client.iter().any(|message| message.len() > LARGE));

    for (mut tracer, pids) in tracers {
        eprintln!("client {client_pid}, server {server_pid}, tracing {pids:?}");
        // The server's last write may return after the client has read it and gone.
        tracer.wait_record("the large result", |record| {
            record["type"] == "gap" || record["length"].as_u64() > Some(LARGE as u64)
        });
        let trace = tracer.stop();
        let records = &trace.records;
        assert_exact(&trace, &truth);
        let transport = if http.replies == Replies::LegacySse { "sse" } else { "http" };
        assert_eq!(values(records, "message", "transport"), set([transport]));
        assert_eq!(values(records, "message", "tls"), set([&http.tls.to_string()]));
        let go = matches!(http.sdk, Sdk::Go | Sdk::GoStripped | Sdk::GoOld);
        assert_eq!(
            values(records, "http", "version"),
            set([if go && http.tls { "2" } else { "1.1" }])
        );

        let session = of_type(records, "session").pop().unwrap();
        assert_eq!(session["server"]["name"], "reference");
        assert!(server.url.contains(session["server"]["address"].as_str().unwrap()), "{session}");
        let stateless = http.sdk == Sdk::Python2 && http.replies != Replies::LegacySse;
        assert_eq!(session["revision"] == "2026-07-28", stateless, "{session}");
        let traced = |pid| pids.contains(&pid).then_some(u64::from(pid));
        for message in of_type(records, "message") {
            let mut ends = [message["sender"].as_u64(), message["receiver"].as_u64()];
            if message["direction"] == "to_client" {
                ends.reverse();
            }
            assert_eq!(ends, [traced(client_pid), traced(server_pid)], "record {}", message["seq"]);
        }
    }
}

#[test]
fn a_legacy_stream_that_is_already_open_joins_its_posts() {
    traced_at_each_end(Http::plain(Sdk::TypeScript, Replies::LegacySse), true);
}

#[test]
fn a_legacy_stream_that_is_already_open_is_read_through_tls() {
    traced_at_each_end(Http::tls(Sdk::Python1, Replies::LegacySse), true);
}

macro_rules! cells {
    ($($name:ident: $scheme:ident $sdk:ident $replies:ident,)+) => {$(
        #[test]
        fn $name() {
            traced_at_each_end(Http::$scheme(Sdk::$sdk, Replies::$replies), false);
        }
    )+};
}

cells! {
    python_1_events: plain Python1 Sse,
    python_1_json: plain Python1 Json,
    python_1_legacy: plain Python1 LegacySse,
    python_1_tls: tls Python1 Sse,
    python_2_events: plain Python2 Sse,
    python_2_legacy: plain Python2 LegacySse,
    python_2_tls_json: tls Python2 Json,
    python_2_tls_legacy: tls Python2 LegacySse,
    typescript_events: plain TypeScript Sse,
    typescript_json: plain TypeScript Json,
    typescript_legacy: plain TypeScript LegacySse,
    typescript_tls: tls TypeScript Sse,
    typescript_tls_legacy: tls TypeScript LegacySse,
    go_json: plain Go Json,
    go_http2: tls Go Sse,
    go_stripped_http2: tls GoStripped Json,
    go_old_and_linked_externally: tls GoOld Json,
}
