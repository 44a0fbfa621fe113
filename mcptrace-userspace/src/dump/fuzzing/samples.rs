//! The smallest images of each container, written from the formats' own descriptions.

use std::io::Write;

use crate::fuzzing::{REPLY, REQUEST};

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn halves(halves: &[u32]) -> Vec<u8> {
    halves.iter().flat_map(|half| half.to_le_bytes()).collect()
}

/// Two ranges that adjoin: a message, and then text of each width that lies across their edge.
fn ranges() -> Vec<[(u64, Vec<u8>); 2]> {
    let text = r#"{"jsonrpc":"2.0","id":2,"result":"é🙂"}"#;
    let seconds = [
        [&[1; 16], &REQUEST[16..], b"\0", &REPLY[..40]].concat(),
        text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        halves(&text.chars().map(u32::from).collect::<Vec<_>>()),
    ];
    let pair = |second: Vec<u8>| {
        let first = [&[0; 8], REPLY, &[0; 4], &second[..24]].concat();
        [(0x2000 - first.len() as u64, first), (0x2000, second[24..].to_vec())]
    };
    seconds.map(pair).into()
}

pub fn lime() -> Vec<Vec<u8>> {
    let range = |(address, bytes): (u64, Vec<u8>)| {
        [words(&[0x1_4c69_4d45, address, address + bytes.len() as u64 - 1, 0]), bytes].concat()
    };
    ranges().into_iter().map(|pair| pair.map(range).concat()).collect()
}

pub fn avml() -> Vec<Vec<u8>> {
    let range = |(address, bytes): (u64, Vec<u8>)| {
        let mut encoder = snap::write::FrameEncoder::new(Vec::new());
        for frame in bytes.chunks(70) {
            encoder.write_all(frame).and_then(|()| encoder.flush()).unwrap();
        }
        let packed = encoder.into_inner().unwrap();
        let header = words(&[0x2_4c4d_5641, address, address + bytes.len() as u64 - 1, 0]);
        [&header[..], &packed, &words(&[packed.len() as u64])].concat()
    };
    ranges().into_iter().map(|pair| pair.map(range).concat()).collect()
}

pub fn elf() -> Vec<Vec<u8>> {
    let process = [halves(&[5, 136, 3]), b"CORE\0\0\0\0".into(), vec![b'a'; 136]].concat();
    let machine = [halves(&[5, 4, 0]), b"QEMU\0\0\0\0".into(), vec![0; 4]].concat();
    let core = |[first, second]: [(u64, Vec<u8>); 2], (is_wide, note): (bool, &Vec<u8>)| {
        let (mut file, mut offset) = match is_wide {
            true => (words(&[0x01_0102_464c_457f, 0, 0x1_003e_0004, 0, 64, 0, 56 << 48, 3]), 232),
            false => (
                halves(&[0x464c_457f, 0x01_0101, 0, 0, 0x3_0004, 1, 0, 52, 0, 0, 32 << 16, 3, 0]),
                148,
            ),
        };
        let segments = [(4, 0, note), (1, first.0, &first.1), (1, second.0, &second.1)];
        for (kind, address, bytes) in segments {
            let size = bytes.len() as u64;
            let fields = [kind, offset, address, address, size, size, 0];
            file.extend(match is_wide {
                true => words(&fields),
                false => [halves(&fields.map(|field| field as u32)), vec![0; 4]].concat(),
            });
            offset += size;
        }
        file.extend(segments.iter().flat_map(|segment| segment.2));
        file
    };
    let forms = [(true, &process), (true, &machine), (false, &process)];
    ranges().into_iter().zip(forms).map(|(ranges, form)| core(ranges, form)).collect()
}

pub fn crashdump() -> Vec<Vec<u8>> {
    let dump = |kind: u8, second: Vec<u8>| {
        let mut file = b"PAGEDU64".to_vec();
        for (at, bytes) in
            [(0x88, words(&[2, 2, 1, 1, 3, 1])), (0xf98, vec![kind]), (0x2000, second)]
        {
            file.resize(at, 0);
            file.extend(bytes);
        }
        [&file, &[0; 8][..], REPLY].concat()
    };
    vec![
        dump(1, Vec::new()),
        dump(5, [b"FDMPDUMP".into(), words(&[0, 0, 0, 0x2040, 2, 9, 0x10a])].concat()),
        dump(
            10,
            [b"\x40\0\0\0RDMPDUMP\0\0\0\0".into(), words(&[0, 0x2050, 0, 2, 1, 1, 3, 1])].concat(),
        ),
    ]
}

pub fn minidump() -> Vec<Vec<u8>> {
    let dump = |([first, second], is_full): ([(u64, Vec<u8>); 2], bool)| {
        // The header, three entries of the directory, process, module, its name, then the list of memory.
        let (one, two, data) = (first.1.len() as u64, second.1.len() as u64, 264);
        let (kind, list) = match is_full {
            true => (9, words(&[2, data, first.0, one, second.0, two])),
            false => {
                (5, words(&[2, first.0, data << 32 | one, second.0, (data + one) << 32 | two]))
            }
        };
        let mut file = halves(&[0x504d_444d, 0xa793, 3, 32, 0, 1 << 30, 2, 0]);
        file.extend(halves(&[15, 24, 68, 4, 112, 92, kind, list.len() as u32, 216]));
        file.extend(halves(&[24, 3, 4242, 1 << 30, 0, 0, 1, 0, 1, 4096, 0, 0, 204]));
        file.resize(204, 0);
        file.extend(b"\x08\0\0\0c\0\\\0p\0y\0".iter().chain(&list));
        file.resize(data as usize, 0);
        [file, first.1, second.1].concat()
    };
    ranges().into_iter().zip([true, false, true]).map(dump).collect()
}
