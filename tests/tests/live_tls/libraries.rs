//! Each library is read exactly, and what cannot be read is a gap.

use std::fs;

use mcptrace_tests::{Run, Tracer, cmd, of_type, paths};
use tempfile::TempDir;

use crate::{address, assert_exact, c_client, fetch, server, through_shell};

/// The runtime is started by a wrapper, as agents are, and has not been seen before.
fn reads_runtime(runtime: &str) {
    let (servers, cache) = ([server(), server()], TempDir::new().unwrap());
    let mut client = through_shell(r#""$@"; exit"#, &fetch(runtime, &servers));
    let trace = Tracer::launch(client.env("CACHE_DIRECTORY", cache.path()), &[]).wait();
    trace.run.ok();
    assert_exact(&trace.records, &servers);
}

#[test]
fn boringssl_in_bun_1_1() {
    reads_runtime("bun-1.1");
}

#[test]
fn boringssl_in_bun_1_3() {
    reads_runtime("bun-1.3");
}

#[test]
fn boringssl_in_bun_1_5() {
    reads_runtime("bun-1.5");
}

#[test]
fn rustls_in_deno() {
    reads_runtime("deno");
}

#[test]
fn stripped_openssl_3_0_and_corked_gnutls() {
    for library in ["static-openssl", "gnutls"] {
        let server = server();
        let trace = Tracer::launch(&c_client(library, &server), &[]).wait();
        trace.run.ok();
        assert_exact(&trace.records, &[server]);
    }
}

#[test]
fn gnutls_in_wget() {
    let server = server();
    let mut wget = cmd!("wget", "-qO-", "--no-check-certificate", server.url);
    wget.arg(r#"--post-data={"jsonrpc":"2.0","id":1,"method":"tools/list"}"#);
    assert!(Run::of(&mut cmd!("wget", "--version")).stdout.contains("+ssl/gnutls"));
    assert_exact(&Tracer::launch(&wget, &[]).wait().records, &[server]);
}

#[test]
fn a_direction_that_passes_the_probes_by_is_a_gap() {
    for (option, missing) in [("unprobed-read", "received"), ("unprobed-write", "sent")] {
        let server = server();
        let trace = Tracer::launch(c_client("gnutls", &server).arg(option), &[]).wait();
        trace.run.ok();
        let mut gaps = of_type(&trace.records, "gap");
        gaps.retain(|gap| gap["reason"] == "tls_unreadable");
        assert_eq!(gaps.len(), 2, "one for each connection: {:#?}", trace.records);
        for gap in gaps {
            let detail = gap["detail"].as_str().unwrap();
            assert!(detail.contains(missing) && detail.contains("GnuTLS"), "{detail}");
            assert_eq!(gap["peer"], address(&server));
        }
    }
}

#[test]
fn the_gap_for_java_names_it() {
    let server = server();
    let java = cmd!("java", paths::workload("tls/Client.java"), server.url);
    let records = Tracer::launch(&java, &[]).wait().records;
    let [gap] = of_type(&records, "gap")[..] else { panic!("{records:#?}") };
    assert!(gap["detail"].as_str().unwrap().contains("Java"), "{gap}");
}

#[test]
fn a_program_is_searched_once_and_a_damaged_cache_is_ignored() {
    let cache = TempDir::new().unwrap();
    let trace = || {
        let server = server();
        let mut client = c_client("static-openssl", &server);
        let trace = Tracer::launch(client.env("CACHE_DIRECTORY", cache.path()), &[]).wait();
        assert_exact(&trace.records, &[server]);
    };
    let read = |path: &_| fs::read_to_string(path).unwrap();
    trace();
    let mut entries = fs::read_dir(cache.path().join("tls")).unwrap().map(|it| it.unwrap().path());
    let entry = entries.find(|path| read(path).contains("ssl_read_ex")).unwrap();
    let (stored, modified) = (read(&entry), || fs::metadata(&entry).unwrap().modified().unwrap());
    let written = modified();
    trace();
    assert_eq!(modified(), written);

    for damaged in [stored.replace(r#""offset":"#, r#""offset":1"#), stored[..20].into()] {
        fs::write(&entry, damaged).unwrap();
        trace();
        assert_eq!(read(&entry), stored);
    }
}
