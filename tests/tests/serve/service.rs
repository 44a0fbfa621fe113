//! The systemd unit, under a temporary root.

use std::fs;

use mcptrace_tests::{Run, cmd, mcptrace};
use tempfile::TempDir;

#[test]
fn each_profiles_unit_is_valid_and_hardened_and_uninstall_keeps_the_evidence() {
    let root = TempDir::new().unwrap();
    let under = |path: &str| root.path().join(path);
    let (unit, link) = (
        under("etc/systemd/system/mcptrace.service"),
        under("etc/systemd/system/multi-user.target.wants/mcptrace.service"),
    );
    fs::create_dir_all(under("srv/100% of $cases")).unwrap();
    let install = |profile: &str, folder: &str| {
        mcptrace!(
            "service",
            "install",
            "--root",
            root.path(),
            "--profile",
            profile,
            "--allow-dir",
            folder
        )
    };
    assert!(install("analysis", "/srv/absent").exits(2).stderr.contains("a folder that exists"));
    assert!(!unit.exists());

    // Exposure runs from 0 to 100, and a unit with no hardening has 96.
    for (profile, exposure, may_trace, may_launch) in [
        ("analysis", "25", false, false),
        ("capture", "35", true, false),
        ("full", "45", true, true),
    ] {
        install(profile, "/srv/100% of $cases").ok();
        assert_eq!(Run::of(&mut cmd!("systemd-analyze", "verify", unit)).ok().stderr, "");
        Run::of(&mut cmd!(
            "systemd-analyze",
            "security",
            "--offline=true",
            "--threshold",
            exposure,
            unit
        ))
        .ok();
        let text = fs::read_to_string(&unit).unwrap();
        for expected in [
            r#""--allow-dir=/srv/100%% of $$cases""#,
            r#""--http=127.0.0.1:8931""#,
            &format!("--profile={profile}"),
        ] {
            assert!(text.contains(expected), "{text}");
        }
        assert_eq!(
            (text.contains("CAP_BPF"), text.contains("CAP_SETUID")),
            (may_trace, may_launch)
        );
        assert!(link.is_symlink());
    }

    let evidence = under("var/lib/mcptrace/evidence.jsonl");
    fs::write(&evidence, "kept").unwrap();
    mcptrace!("service", "uninstall", "--root", root.path()).ok();
    assert!(!unit.exists() && !link.is_symlink() && evidence.exists());
    assert!(
        mcptrace!("service", "uninstall", "--root", root.path())
            .exits(2)
            .stderr
            .contains("not installed")
    );
}

#[test]
fn the_units_command_line_is_one_that_serve_takes() {
    let root = TempDir::new().unwrap();
    let data = root.path().join("data");
    // With the same path outside the root and under it.
    fs::create_dir_all(root.path().join(root.path().strip_prefix("/").unwrap())).unwrap();
    mcptrace!(
        "service",
        "install",
        "--root",
        root.path(),
        "--allow-dir",
        root.path(),
        "--data-dir",
        data,
        "--http",
        "0"
    )
    .ok();
    let unit = fs::read_to_string(root.path().join("etc/systemd/system/mcptrace.service"))
        .unwrap()
        .replace("\\\n", "");
    let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    let words: Vec<_> = line.split('"').skip(1).step_by(2).collect();
    let mut server = mcptrace_tests::Process::spawn(cmd!(words[0]).args(&words[1..]));
    server.wait_for("the server to listen", |server| {
        server.stderr().contains("serving http://127.0.0.1:").then_some(())
    });
}
