//! The orders of records that decide these rules. The end-to-end tests cover what real processes do.

use crate::analysis::findings::{Finding, Level, Query, Rule, check};
use crate::analysis::fixture::{CLIENT, SERVER, at, call, input, ok, records, sent};
use crate::analysis::secrets::Masker;
use crate::evidence::{
    Close, Direction, End, Message, Process, ProcessEvent, Record, Role, Session, Transport,
};

const CHILD: u32 = 30;
const STRANGER: u32 = 40;

fn start(pid: u32, ppid: u32) -> Process {
    let (event, time) = (Some(ProcessEvent::Start), at(0));
    Process { event, time, pid, ppid: Some(ppid), comm: "program".into(), ..Process::default() }
}

fn exit(millis: i64, pid: u32, status: i32) -> Process {
    let (event, time) = (Some(ProcessEvent::Exit), at(millis));
    Process { event, time, pid, exit_code: Some(status), ..Process::default() }
}

fn killed(millis: i64, signal: i32, by: Option<u32>) -> Process {
    let (exit_signal, received_signal) = (Some(signal), Some(signal));
    Process {
        exit_code: None,
        exit_signal,
        received_signal,
        signalled_by: by,
        ..exit(millis, SERVER, 0)
    }
}

fn close(millis: i64, by: Role) -> Close {
    let direction = if by == Role::Client { Direction::ToServer } else { Direction::ToClient };
    let (session, direction) = (Some("s1".into()), Some(direction));
    Close { time: at(millis), session, direction, by: Some(by), ..Close::default() }
}

fn session(id: &str, server: u32) -> Session {
    let end = |pid| End { pid: Some(pid), ..End::default() };
    let (transport, client, server) = (Some(Transport::Stdio), end(CLIENT), end(server));
    Session { session: id.into(), transport, client, server, ..Session::default() }
}

/// The findings of these rules, for a stdio session that has had one good call and then these records.
fn found(rest: Vec<Record>) -> Vec<Finding> {
    let first = records![
        start(CLIENT, 1),
        start(SERVER, CLIENT),
        start(CHILD, SERVER),
        session("s1", SERVER),
        call(0, 0, "first"),
        ok(0, 0)
    ];
    let all = check(&mut [input([first, rest].concat())], &Query::default(), Masker::default());
    let ours =
        [Rule::ServerCrashed, Rule::StdinStolen, Rule::ReplyNotFlushed, Rule::ServerOrphaned];
    all.unwrap().data.into_iter().filter(|finding| ours.contains(&finding.rule)).collect()
}

fn rules(rest: Vec<Record>) -> Vec<Rule> {
    found(rest).into_iter().map(|finding| finding.rule).collect()
}

#[test]
fn an_exit_is_a_crash_only_while_the_client_wants_the_server() {
    let (asked, gone) = (|| call(10, 1, "work"), |millis| close(millis, Role::Server));
    let ended = |millis| close(millis, Role::Client);
    let from_child = Message { sender: Some(CHILD), ..ok(30, 1) };
    let cases = [
        ("while idle", true, records![exit(20, SERVER, 1)]),
        ("cleanly while idle", false, records![gone(20), exit(20, SERVER, 0)]),
        ("cleanly in a call", true, records![asked(), gone(20), exit(20, SERVER, 0)]),
        ("at shutdown", false, records![ended(10), exit(20, SERVER, 1)]),
        ("fed by a script", true, records![asked(), ended(11), exit(900, SERVER, 1)]),
        ("after its client gave up", false, records![asked(), ended(9000), exit(9001, SERVER, 1)]),
        (
            "after closing its output",
            true,
            records![asked(), gone(5000), ended(5001), exit(5002, SERVER, 1)],
        ),
        ("after its client", false, records![asked(), exit(20, CLIENT, 0), exit(30, SERVER, 1)]),
        ("handing over to a child", false, records![asked(), exit(20, SERVER, 1), from_child]),
        ("killed by its client", false, records![asked(), killed(20, 9, Some(CLIENT))]),
        ("killed by the kernel", true, records![killed(20, 9, None)]),
        ("interrupted at a terminal", false, records![asked(), killed(20, 2, None)]),
        ("stopped while idle", false, records![killed(20, 15, Some(STRANGER))]),
        ("stopped in a call", true, records![asked(), killed(20, 15, Some(STRANGER))]),
    ];
    for (name, is_crash, records) in cases {
        assert_eq!(
            rules(records),
            Vec::from_iter(is_crash.then_some(Rule::ServerCrashed)),
            "{name}"
        );
    }
}

#[test]
fn a_server_may_exit_on_discovery_if_it_then_starts_again() {
    let (first, second) = (21, 22);
    let of = |id: &str, server, message: Message| {
        let (client, server) = (Some(CLIENT), Some(server));
        let to_server = message.direction == Some(Direction::ToServer);
        let (sender, receiver) = if to_server { (client, server) } else { (server, client) };
        Message { session: Some(id.into()), sender, receiver, ..message }
    };
    let died = records![
        start(first, CLIENT),
        session("s2", first),
        of("s2", first, sent(10, r#""id":1,"method":"server/discover""#)),
        exit(20, first, 1)
    ];
    assert_eq!(rules(died.clone()), [Rule::ServerCrashed]);
    for millis in [30, 2000] {
        let again = records![
            start(second, CLIENT),
            session("s3", second),
            of("s3", second, sent(millis, r#""id":1,"method":"initialize""#)),
            of("s3", second, ok(millis, 1))
        ];
        assert_eq!(rules([died.clone(), again].concat()), []);
    }
}

#[test]
fn a_wrapper_does_not_hide_how_its_child_ended() {
    let child = Process { exit_code: None, exit_signal: Some(11), ..exit(19, CHILD, 0) };
    let summary = &found(records![child, exit(20, SERVER, 139)])[0].summary;
    assert!(
        summary.contains("status 139")
            && summary.contains("pid 30, was killed by signal 11 (SIGSEGV)")
    );
}

#[test]
fn a_request_that_a_child_read_is_stolen_only_if_it_stays_unanswered() {
    let read = || Message { receiver: Some(CHILD), ..call(10, 1, "work") };
    assert_eq!(rules(records![read(), close(20, Role::Server)]), [Rule::StdinStolen]);
    assert_eq!(rules(records![read(), ok(20, 1)]), []);
    assert_eq!(rules(records![read()]), []);
}

#[test]
fn a_late_reply_is_taken_for_buffered_only_if_it_comes_with_the_close() {
    let late = |closed, answered| {
        records![call(0, 1, "work"), close(closed, Role::Client), ok(answered, 1)]
    };
    let finding = &found(late(10_000, 10_020))[0];
    assert_eq!((finding.rule, finding.confidence), (Rule::ReplyNotFlushed, Level::Medium));
    assert_eq!(rules(late(10_000, 12_000)), []);
    assert_eq!(rules(late(5, 6)), []);
}

#[test]
fn a_server_has_a_few_seconds_to_follow_its_client() {
    let ends = |millis| records![exit(100, CLIENT, 0), exit(millis, SERVER, 0)];
    assert_eq!(rules(ends(6000)), [Rule::ServerOrphaned]);
    assert_eq!(rules(ends(2500)), []);
    assert_eq!(rules(records![exit(100, CLIENT, 0), call(200, 1, "work"), ok(9000, 1)]), []);
}
