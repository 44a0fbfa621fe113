//! The evidence reader: its buffer's size changes nothing, what it reads survives being written again, and only a
//! file that ends with the hash of its lines is verified.

use std::io::BufReader;

use super::{JSON_RPC, Target};
use crate::evidence::{Digest, Reader, Record, Tally, Writer};

pub const EVIDENCE: Target = Target {
    check,
    seeds,
    words: &[JSON_RPC, b"\"type\":|\"seq\":0|\"format\":|{\n|\n}\n|\"0x|1e400|\"raw_base64\":"],
};

fn seeds() -> Vec<Vec<u8>> {
    let sample = include_str!("../../../tests/formats/v1.jsonl");
    let records = read(sample.as_bytes(), 4096).expect("the sample reads").0;
    let pretty =
        |line| format!("{:#}\r\n", serde_json::from_str::<serde_json::Value>(line).unwrap());
    let pairs = records[1..].iter().map(|record| seal(&[records[0].clone(), record.clone()]));
    pairs.chain([sample.lines().take(3).map(pretty).collect::<String>().into()]).collect()
}

/// The records, and whether they are verified.
fn read(bytes: &[u8], buffer: usize) -> Option<(Vec<Record>, bool)> {
    let mut reader = Reader::new(BufReader::with_capacity(buffer, bytes)).ok()?;
    let records = reader.by_ref().map(|entry| entry.expect("no I/O fails").record).collect();
    let is_verified = serde_json::json!(reader.integrity()) == "verified";
    assert!(is_verified || !(reader.warnings().is_empty() || reader.coverage().reasons.is_empty()));
    Some((records, is_verified))
}

fn seal(records: &[Record]) -> Vec<u8> {
    let mut writer = Writer::default();
    let mut text: Vec<u8> =
        records.iter().flat_map(|record| writer.encode(record).to_vec()).collect();
    let summary = writer.seal(Tally::default().summary(&[]));
    text.extend(writer.encode(&summary));
    text
}

fn check(input: &[u8]) -> usize {
    let found = read(input, 4096);
    assert_eq!(read(input, 3), found, "the size of the buffer changes nothing");
    let Some((records, is_verified)) = found else { return 0 };
    if is_verified {
        let Some(Record::Summary(summary)) = records.last() else { panic!("a summary is last") };
        let lines = input.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_end);
        let lines = lines.map(|line| line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line));
        let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
        let mut hashed = Vec::new();
        let is_hashed = lines.iter().any(|line| {
            hashed.extend([line, &b"\n"[..]].concat());
            Digest::of(&hashed) == summary.sha256
        });
        assert!(is_hashed, "the hash is of the lines");
    }
    let (mut again, _) = read(&seal(&records), 4096).expect("what was written reads");
    again.pop();
    assert_eq!(again, records, "records survive being written");
    // A summary ends a file, and what follows it reads as another that was joined to it.
    let one_file = records.split(|record| matches!(record, Record::Summary(_))).next();
    if let Some(one_file @ [first, ..]) = one_file {
        let (_, is_verified) = read(&seal(one_file), 4096).expect("what was written reads");
        assert_eq!(is_verified, matches!(first, Record::Header(_)));
    }
    records.len()
}
