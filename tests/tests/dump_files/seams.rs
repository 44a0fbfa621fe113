//! Messages across physical pages that no page table joins.

use mcptrace_tests::*;
use serde_json::json;
use tempfile::TempDir;

use crate::{lime, write};

const PAGE: usize = 4096;

fn long_reply(id: u64, letter: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{"t":"{}"}}}}"#, letter.repeat(3000))
}

/// Two pages in which a real Python string, header and all, begins at `offset`.
fn python_pages(text: &str, offset: usize) -> Vec<u8> {
    let script = "import ctypes, sys; s = sys.argv[1][1:]; print(ctypes.string_at(id(s), sys.getsizeof(s)).hex())";
    let python = Run::of(&mut cmd!(Sdk::Python1.program(), "-c", script, format!(" {text}")));
    let mut pages = [vec![0; offset], hex::decode(python.ok().stdout.trim()).unwrap()].concat();
    pages.resize(2 * PAGE, 0);
    pages
}

#[test]
fn the_halves_of_two_strings_are_no_message() {
    let folder = TempDir::new().unwrap();
    let (text, other) = (long_reply(1, "a"), long_reply(2, "b"));
    let own = python_pages(&text, 2048);
    // The other string's second page makes the text longer than it was, or shorter.
    for offset in [3072, 1536] {
        let pages = [&own[..PAGE], &python_pages(&other, offset)[PAGE..]].concat();
        let path = write(&folder, "memory.lime", lime(0, 0x1fff, &pages));
        let records = mcptrace!("dump", path, "--json").ok().records();
        assert_same_messages(&messages(&records), &[""; 0]);
        let [fragment] = of_type(&records, "fragment")[..] else { panic!("{records:?}") };
        assert_eq!(json!([fragment["id"], fragment["missing"]]), json!([1, "tail"]));
        let raw = fragment["raw"].as_str().unwrap();
        assert!(text.starts_with(raw) && raw.len() > 1900 && own[..PAGE].ends_with(raw.as_bytes()));
    }
}

#[test]
fn a_message_across_pages_is_marked_unless_its_header_bears_it_out() {
    let (folder, text) = (TempDir::new().unwrap(), long_reply(1, "a"));
    let mut pages = python_pages(&text, 2048);
    for mark in [json!(null), json!(true)] {
        let path = write(&folder, "memory.lime", lime(0, 0x1fff, &pages));
        let records = mcptrace!("dump", path, "--json").ok().records();
        assert_schema(&records);
        assert_same_messages(&messages(&records), &[&text]);
        assert_eq!(of_type(&records, "message")[0]["locations"][0]["maybe_spliced"], mark);
        let transcript = mcptrace!("dump", path).ok().stdout;
        assert_eq!(transcript.contains("may be a splice"), mark == true, "{transcript}");
        // As freeing the block does.
        pages[2048..][..32].fill(0);
    }
}
