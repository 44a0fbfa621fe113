//! BTF. An input is either the bytes themselves, or the plan of a structure whose offsets are then known.

use super::{Choices, Target};
use crate::btf::Btf;

pub const BTF: Target =
    Target { check, seeds, words: &[b"\x9f\xeb\x01\0|\x01\0\0\x04|\x01\0\0\x85|root\0"] };

fn seeds() -> Vec<Vec<u8>> {
    let plan =
        b"\x02\x03\0\0\0\x01\x01\x04\x01\x02\x08\x07\0\x02\x09\x02\x01\0\0\x05\x13\x02\0\x01";
    vec![[b"\x01", &plan[..]].concat(), [&[0], &build(plan).0[..]].concat()]
}

fn check(input: &[u8]) -> usize {
    let mut choices = Choices(input);
    if choices.pick(&[false, true]) {
        let (bytes, members) = build(choices.0);
        let btf = Btf::parse(&bytes).expect("sound BTF parses");
        members.iter().for_each(|(path, at)| assert_eq!(btf.offset(path), Ok(*at), "{path}"));
        assert!(btf.offset("root.absent").is_err() && btf.size("root") == Ok(4096));
        return members.len();
    }
    let answers = |bytes: &[u8]| {
        let btf = Btf::parse(bytes).ok()?;
        let paths = ["root.m1", "root.m2", "root.m3", "root.m1.m2", "root.m4.m5", "root.absent"];
        Some((paths.map(|path| btf.offset(path).ok()), btf.size("root").ok()))
    };
    let Some(found) = answers(choices.0) else { return 0 };
    let followed = answers(&[choices.0, b"m1\0root\0"].concat());
    assert_eq!(followed, Some(found), "nothing is read past the sections");
    found.0.iter().flatten().count()
}

/// BTF with a structure `root`, and the path and offset of each member in it.
fn build(plan: &[u8]) -> (Vec<u8>, Vec<(String, u64)>) {
    let mut builder = Builder { strings: b"\0root\0".into(), ..Builder::default() };
    builder.add(&[0, 1 << 24, 4, 32]);
    builder.aggregate(&mut Choices(plan), "root", 0, 0);
    let Builder { types, strings, members, .. } = builder;
    let size = 4 * types.len() as u32;
    let header = [0x0001_eb9f, 24, 0, size, size, strings.len() as u32];
    let words = header.iter().chain(&types).flat_map(|word| word.to_le_bytes());
    (words.chain(strings).collect(), members)
}

#[derive(Default)]
struct Builder {
    types: Vec<u32>,
    count: u32,
    strings: Vec<u8>,
    members: Vec<(String, u64)>,
}

impl Builder {
    fn add(&mut self, words: &[u32]) -> u32 {
        self.types.extend(words);
        self.count += 1;
        self.count
    }

    /// Adds a structure or union that lies at `base` of the root, and gives its id.
    fn aggregate(&mut self, plan: &mut Choices, path: &str, base: u64, depth: u32) -> u32 {
        let (form, count) = (plan.byte(), u32::from(plan.byte() % 6));
        let (has_widths, is_union) = (u32::from(form & 1), u32::from(form & 4 != 0 && depth > 0));
        let info = has_widths << 31 | (4 + is_union) << 24 | count;
        let mut words = vec![u32::from(depth == 0), info, 4096];
        for _ in 0..count {
            let offset = u32::from(plan.byte());
            let at = base + u64::from(offset);
            let shape = if depth < 8 { plan.byte() % 3 } else { 0 };
            let (mut name, mut path) = (0, path.to_owned());
            if shape != 1 {
                let text = format!("m{}", self.members.len() + 1);
                (name, path) = (self.strings.len() as u32, format!("{path}.{text}"));
                self.strings.extend(text.bytes().chain([0]));
                self.members.push((path.clone(), at));
            }
            let inner = if shape == 0 { 1 } else { self.aggregate(plan, &path, at, depth + 1) };
            words.extend([
                name,
                self.other(plan.byte(), inner),
                (3 * has_widths) << 24 | (8 * offset),
            ]);
        }
        self.add(&words)
    }

    /// Adds a type of any other kind, with the size that the kernel's `Documentation/bpf/btf.rst` gives it. Gives an id
    /// that stands for `id`.
    fn other(&mut self, choice: u8, id: u32) -> u32 {
        let (kind, count) = (u32::from(choice % 20), u32::from(choice / 20));
        let (count, extra) = match kind {
            8..=11 | 18 => return self.add(&[0, kind << 24, id]),
            1 | 14 | 17 => (0, 1),
            2 | 7 | 16 => (0, 0),
            3 => (0, 3),
            // A function keeps its linkage where the others keep a count.
            12 => (count % 3, 0),
            6 | 13 => (count, 2 * count),
            15 | 19 => (count, 3 * count),
            _ => return id,
        };
        self.add(&[vec![0, kind << 24 | count, 1], vec![0; extra as usize]].concat());
        id
    }
}
