//! The build without live capture, which is what Windows and macOS get.

use mcptrace_tests::mcptrace;

#[test]
#[ignore = "needs a binary built with --no-default-features, as `cargo xtask test` makes"]
fn what_needs_linux_is_refused_in_one_line() {
    let own = std::process::id().to_string();
    for run in [
        mcptrace!("live", "--pid", own, "--duration", "1s"),
        mcptrace!("diagnose", "--pid", own, "--duration", "1s"),
        mcptrace!("dump", "--running", "--pid", own),
    ] {
        let error = run.exits(2).stderr;
        assert!(error.contains("build") && error.lines().count() == 1, "{error}");
    }
}
