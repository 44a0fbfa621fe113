//! ELF cores in the forms that their writers give them.

use mcptrace_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{core, reasons, reply, words, write};

fn dump(image: &[u8]) -> Vec<Value> {
    let folder = TempDir::new().unwrap();
    let records = mcptrace!("dump", write(&folder, "core", image), "--json").ok().records();
    assert_same_messages(&messages(&records), &[reply(1)]);
    records
}

fn place(records: &[Value]) -> &Value {
    &of_type(records, "message")[0]["locations"][0]
}

/// With 65,535 segments or more, Linux puts `PN_XNUM` in the header, and the count in a section header after the memory.
#[test]
fn an_extended_count_of_segments_is_read_even_from_a_cut_core() {
    let text = reply(1);
    let mut image = core(77, &[[0x5000, 0x1000, text.len() as u64]], text.as_bytes());
    let end = image.len();
    image[40..48].copy_from_slice(&words(&[end as u64]));
    image[56..64].copy_from_slice(&words(&[1 << 32 | 64 << 16 | 0xffff]));
    image.extend(words(&[0, 0, 0, 0, 1, 2 << 32, 0, 0]));
    for image in [&image, &image[..end]] {
        let records = dump(image);
        let place = place(&records);
        assert_eq!(json!([place["pid"], place["virtual_address"]]), json!([77, "0x5000"]));
    }
}

/// `makedumpfile -E` splits a segment around the pages that it leaves out, the kernel's own included.
#[test]
fn a_kernel_image_in_several_segments_is_no_overlap() {
    let mut image = words(&[0x01_0102_464c_457f, 0, 1 << 32 | 62 << 16 | 4, 0, 64, 0, 56 << 48, 4]);
    let bases = [0xffff_ffff_8000_0000, 0xffff_8880_0000_0000];
    let segments = bases.iter().flat_map(|base| [0x100_0000, 0x200_0000].map(|at| (base + at, at)));
    for (page, (mapped, physical)) in (1..).zip(segments) {
        image.extend(words(&[1, page << 12, mapped, physical, 4096, 4096, 0]));
    }
    image.resize(5 << 12, 0);
    for page in [2, 4] {
        image[page << 12..][..reply(1).len()].copy_from_slice(reply(1).as_bytes());
    }
    let records = dump(&image);
    assert_eq!(place(&records)["physical_address"], "0x2000000");
    assert_eq!(reasons(&records), &json!(["kernel_unreadable"]));
}

#[test]
fn a_core_with_no_segments_is_carved_as_raw_bytes() {
    let mut image = core(77, &[], reply(1).as_bytes());
    image[32..40].fill(0);
    image[56..58].fill(0);
    assert_eq!(place(&dump(&image))["file_offset"], "0x1000");
}
