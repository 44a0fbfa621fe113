//! The reference workload on the official SDKs, against a `tee` of the wire.

use mcptrace_tests::{
    Reference, Sdk, Tracer, assert_same_messages, assert_schema, messages, of_type,
};
use serde_json::Value;

use crate::assert_complete;

#[track_caller]
fn assert_session(records: &[Value], stdout: &str, client: u32, server: u32) {
    assert_complete(records);
    for message in of_type(records, "message") {
        let ends =
            if message["direction"] == "to_server" { [client, server] } else { [server, client] };
        assert_eq!([&message["sender"], &message["receiver"]], ends, "{message}");
        assert_eq!([&message["session"], &message["transport"]], ["s1", "stdio"]);
        assert_eq!(message["faults"], Value::Array(vec![]));
    }
    // The 64 echoes, the handshake and the list of tools.
    assert!(stdout.contains("66 calls: 66 ok. 0 bytes lost."), "{stdout}");
}

#[test]
fn both_ends_and_their_relays_give_each_message_once() {
    for sdk in Sdk::OFFICIAL {
        let mut session = Reference::natural(sdk).with_tee().start();
        let client = session.client_pid();
        let tracer = Tracer::attach(&[client], &[]);
        session.run();
        let truth = session.finish().unwrap().all();
        let trace = tracer.wait();

        assert_eq!(truth.len(), if sdk == Sdk::TypeScript { 134 } else { 133 });
        assert_same_messages(&messages(&trace.records), &truth);
        assert_schema(&trace.records);
        let last = *of_type(&trace.records, "session").last().unwrap();
        let server = last["server"]["pid"].as_u64().unwrap() as u32;
        assert_session(&trace.records, &trace.run.stdout, client, server);
        let relayed =
            |message: &&Value| message["hops"].as_array().is_some_and(|hops| hops.len() == 1);
        assert!(of_type(&trace.records, "message").iter().all(relayed));
    }
}

#[test]
fn a_server_that_is_blocked_in_read_loses_no_request() {
    for sdk in Sdk::OFFICIAL {
        let mut session = Reference::natural(sdk).start();
        let (client, server) = (session.client_pid(), session.server_pid());
        let tracer = Tracer::attach(&[server], &[]);
        session.run();
        let mut tracer = tracer;
        tracer.wait_record("the last reply", |record| {
            record["id"] == 65 && record["kind"] == "response"
        });
        session.finish();
        let trace = tracer.wait();

        assert_same_messages(&messages(&trace.records), &Reference::natural(sdk).truth().all());
        assert_session(&trace.records, &trace.run.stdout, client, server);
    }
}

#[test]
fn a_launched_command_is_traced_from_its_first_byte() {
    let folder = tempfile::tempdir().unwrap();
    let trace =
        Tracer::launch(&Reference::natural(Sdk::Python2).command(folder.path()), &[]).wait();
    assert_same_messages(
        &messages(&trace.records),
        &Reference::natural(Sdk::Python2).truth().all(),
    );
    assert_complete(&trace.records);
    assert!(
        trace.run.stderr.contains("66 calls: 66 ok.") && !trace.run.stdout.contains("66 calls")
    );
}
