//! The ground truth that other tests rely on is itself right.

use mcptrace_tests::{Reference, Sdk, assert_same_messages, sha256};

#[test]
fn a_retaining_client_holds_what_a_separate_run_sends() {
    for sdk in Sdk::OFFICIAL {
        let mut sent = Reference::natural(sdk).truth().all();
        // server-everything also announces that its list of tools has changed.
        assert_eq!(sent.len(), if sdk == Sdk::TypeScript { 134 } else { 133 });
        sent.push(Reference::NEVER_SENT.to_owned());

        let mut session = Reference::retained(sdk).start();
        assert_ne!(session.server_pid(), session.client_pid());
        let held: Vec<_> = session.run().frames.into_iter().map(|frame| frame.sha256).collect();
        session.finish();
        assert_same_messages(&held, &sent.iter().map(sha256).collect::<Vec<_>>());
    }
}
