//! `dump` on real SDK processes: their cores, and while they run.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;

use mcptrace_tests::*;
use serde_json::Value;
use tempfile::TempDir;

fn built(sdk: Sdk) -> Vec<String> {
    [Reference::natural(sdk).truth().all(), vec![Reference::NEVER_SENT.into()]].concat()
}

/// The copy of each frame at the address where the client says that it is.
fn reported_copies<'a>(records: &'a [Value], report: &Report) -> Vec<(&'a Value, &'a Value)> {
    assert_eq!(report.frames.len(), 134);
    let copy = |frame: &Frame| {
        let message = records.iter().find(|record| record["sha256"] == frame.sha256).unwrap();
        let address = format!("{:#x}", frame.address.unwrap());
        let mut copies = message["locations"].as_array().unwrap().iter();
        (
            message,
            copies.find(|at| at["pid"] == report.pid && at["virtual_address"] == address).unwrap(),
        )
    };
    report.frames.iter().map(copy).collect()
}

#[test]
fn a_retained_run_that_is_traced_and_dumped_confirms_all_but_the_decoy() {
    let (folder, mut session) =
        (TempDir::new().unwrap(), Reference::retained(Sdk::Python1).start());
    let tracer = Tracer::attach(&[session.client_pid()], &["-q"]);
    let report = session.run();
    let cores = [session.client_pid(), session.server_pid()].map(|pid| gcore(pid, folder.path()));
    let (trace, evidence) = (tracer.stop(), folder.path().join("memory.jsonl"));
    mcptrace!("dump", cores[0], cores[1], "-o", evidence).ok();

    let (records, core) = (read_records(&evidence), File::open(&cores[0]).unwrap());
    assert_schema(&records);
    assert_same_messages(&messages(&records), &built(Sdk::Python1));
    for (message, at) in reported_copies(&records, &report) {
        let offset = u64::from_str_radix(&at["file_offset"].as_str().unwrap()[2..], 16).unwrap();
        let mut bytes = vec![0; message["length"].as_u64().unwrap() as usize];
        core.read_exact_at(&mut bytes, offset).unwrap();
        assert_eq!(message["sha256"], sha256(bytes));
    }

    // The decoy was built before the tracer attached, so it is explained, and the status is 0.
    for memory in [&[evidence][..], &cores] {
        let compared =
            Run::of(cmd!(binary(), "compare", "--json", trace.path).args(memory)).ok().json();
        let rows = compared["data"].as_array().unwrap();
        let with = |verdict| rows.iter().filter(move |row| row["verdict"] == verdict);
        assert_eq!((with("confirmed").count(), rows.len()), (133, 134));
        assert_eq!(with("memory_only").map(|row| &row["id"]).collect::<Vec<_>>(), [900_001]);
    }

    // gcore writes its notes last, so a cut core loses its pid and keeps its addresses.
    let cut = File::options().write(true).open(&cores[0]).unwrap();
    cut.set_len(cut.metadata().unwrap().len() - (1 << 20)).unwrap();
    let records = mcptrace!("dump", cores[0], "--json").ok().records();
    assert!(messages(&records).len() > 100);
    assert!(of_type(&records, "gap").iter().any(|gap| gap["reason"] == "image_truncated"));
}

#[test]
fn running_processes_are_read_and_carry_on() {
    for sdk in [Sdk::Python2, Sdk::TypeScript] {
        let mut session = Reference::retained(sdk).start();
        let report = session.run();
        let pids = [session.client_pid(), session.server_pid()].map(|pid| pid.to_string());
        let records =
            mcptrace!("dump", "--running", "--pid", pids[0], pids[1], "--json").ok().records();
        assert_same_messages(&messages(&records), &built(sdk));
        assert!(of_type(&records, "gap").is_empty(), "{:?}", of_type(&records, "gap"));
        if sdk == Sdk::Python2 {
            assert!(
                reported_copies(&records, &report)
                    .iter()
                    .all(|(_, at)| at["file_offset"].is_null())
            );
        }
        let server = of_type(&records, "process")
            .into_iter()
            .find(|process| process["pid"] == session.server_pid())
            .unwrap();
        let stat = fs::read_to_string(format!("/proc/{}/stat", pids[1])).unwrap();
        assert_eq!(server["start_ticks"].to_string(), stat.split(' ').nth(21).unwrap());
        assert_eq!(server["ppid"], report.pid);
        session.finish();
    }
}

#[test]
fn a_process_that_cannot_be_read_gets_one_line() {
    let child = Process::spawn(&mut cmd!("cat"));
    let pid = child.pid().to_string();
    // The checkout may be closed to other users.
    let folder = TempDir::new().unwrap();
    fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    let copy = folder.path().join("mcptrace");
    Run::of(&mut cmd!("cp", binary(), copy)).ok();
    let denied = Run::of(cmd!(copy, "dump", "--running", "--pid", pid).uid(65534)).exits(2);
    assert_eq!(
        denied.stderr,
        format!("mcptrace: cannot scan process {pid}: permission denied; run with sudo\n")
    );
    // No pid is ever this large.
    assert!(
        mcptrace!("dump", "--running", "--pid", "5000000")
            .exits(2)
            .stderr
            .contains("no such process")
    );
}
