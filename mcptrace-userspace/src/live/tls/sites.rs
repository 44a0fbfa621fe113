//! Finds the places to probe in a program or library: OpenSSL by its symbols, and Go by its own function table.

use std::fs::File;

use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use object::read::elf::ElfFile64;
use object::{
    Architecture, Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache,
    ReadRef,
};

/// A probe's program, and the offset in the file to put it at.
pub type Site = (&'static str, u64);

/// Return probes come first, so that a call whose entry is seen is seen to the end.
const OPENSSL: [(&str, &[&str]); 5] = [
    ("SSL_free", &["ssl_free"]),
    ("SSL_write", &["ssl_write_return", "ssl_call"]),
    ("SSL_write_ex", &["ssl_write_return", "ssl_call_ex"]),
    ("SSL_read", &["ssl_read_return", "ssl_call"]),
    ("SSL_read_ex", &["ssl_read_return", "ssl_call_ex"]),
];

/// Each function's program for its entry, and for its return instructions.
const GO: [(&str, &str, Option<&str>); 3] = [
    ("crypto/tls.(*Conn).Close", "go_close", None),
    ("crypto/tls.(*Conn).Write", "go_write", None),
    ("crypto/tls.(*Conn).Read", "go_read", Some("go_read_return")),
];

/// No function of `crypto/tls` comes near this size.
const MAX_FUNCTION: u64 = 1 << 20;

type Elf<'a> = ElfFile64<'a, Endianness, &'a ReadCache<File>>;

/// Nothing for a file that is not x86-64 ELF, or has no TLS that can be probed.
pub fn find(file: File) -> Vec<Site> {
    let data = ReadCache::new(file);
    let Some(elf) = Elf::parse(&data).ok().filter(|elf| elf.architecture() == Architecture::X86_64)
    else {
        return Vec::new();
    };
    let mut sites = go(&elf, &data).unwrap_or_default();
    sites.extend(openssl(&elf));
    sites
}

fn file_offset(elf: &Elf, address: u64) -> Option<u64> {
    elf.segments().find_map(|segment| {
        let ((start, length), into) =
            (segment.file_range(), address.checked_sub(segment.address())?);
        (into < length).then(|| start.checked_add(into))?
    })
}

fn openssl(elf: &Elf) -> Vec<Site> {
    let mut offsets = [None; OPENSSL.len()];
    for (table, strings) in [(elf.dynamic_symbols(), ".dynstr"), (elf.symbols(), ".strtab")] {
        // One read of the names serves all the symbols, and rules out most files at once.
        let Some(names) = elf.section_by_name(strings).and_then(|section| section.data().ok())
        else {
            continue;
        };
        if offsets.iter().any(Option::is_some)
            || memchr::memmem::find(names, b"SSL_write").is_none()
        {
            continue;
        }
        for symbol in table.filter(|symbol| symbol.is_definition()) {
            let name = names
                .get(symbol.elf_symbol().st_name.get(elf.endian()) as usize..)
                .unwrap_or_default();
            let is = |wanted: &str| {
                name.strip_prefix(wanted.as_bytes()).is_some_and(|rest| rest.starts_with(&[0]))
            };
            if let Some(at) = OPENSSL.iter().position(|(wanted, _)| is(wanted)) {
                offsets[at] = file_offset(elf, symbol.address());
            }
        }
    }
    let found = OPENSSL
        .iter()
        .zip(offsets)
        .filter_map(|((_, programs), offset)| Some((*programs, offset?)));
    found
        .flat_map(|(programs, offset)| programs.iter().map(move |program| (*program, offset)))
        .collect()
}

/// The address of Go's function table, which stripping leaves, and the bytes from there on.
fn go_table<'a>(elf: &Elf<'a>) -> Option<(u64, &'a [u8])> {
    elf.section_by_name(".go.buildinfo")?;
    // Before Go 1.26, a position-independent program that the system's linker made has it amid other data.
    let names = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"];
    let section = names.into_iter().find_map(|name| elf.section_by_name(name))?;
    let bytes = section.data().ok()?;
    let is_header = |word: &[u8; 8]| matches!(word, [0xf0 | 0xf1, 0xff, 0xff, 0xff, 0, 0, 1, 8]);
    let at = 8 * bytes.as_chunks().0.iter().position(is_header)?;
    Some((section.address().checked_add(at as u64)?, &bytes[at..]))
}

/// Reads the function table in its form since Go 1.18.
fn go(elf: &Elf, data: &ReadCache<File>) -> Option<Vec<Site>> {
    let (address, table) = go_table(elf)?;
    let word = |at: usize| Some(u64::from_le_bytes(*table.get(at..)?.first_chunk()?) as usize);
    let half = |at: usize| Some(u32::from_le_bytes(*table.get(at..)?.first_chunk()?));
    let (count, names, functions) = (word(8)?, table.get(word(32)?..)?, word(64)?);
    let entry = |index: usize| {
        functions.checked_add(index.checked_mul(8)?).and_then(|at| Some((half(at)?, half(at + 4)?)))
    };
    let text = text_start(elf, data, address)?;
    let mut sites = Vec::new();
    for index in 0..count {
        let ((start, info), (end, _)) = (entry(index)?, entry(index + 1)?);
        let name = names.get(half(functions + info as usize + 4)? as usize..)?;
        let is = |wanted: &str| {
            name.strip_prefix(wanted.as_bytes()).is_some_and(|rest| rest.starts_with(&[0]))
        };
        let Some((_, on_entry, on_return)) = GO.iter().find(|(wanted, ..)| is(wanted)) else {
            continue;
        };
        let offset = file_offset(elf, text.checked_add(start.into())?)?;
        let code = data
            .read_bytes_at(offset, u64::from(end.checked_sub(start)?).min(MAX_FUNCTION))
            .ok()?;
        let (body, returns) = go_offsets(code)?;
        sites.extend(
            on_return
                .iter()
                .flat_map(|program| returns.iter().map(move |at| (*program, offset + at))),
        );
        sites.push((*on_entry, offset + body));
    }
    Some(sites)
}

/// Where Go's code begins, which with an external linker is not where `.text` does.
fn text_start(elf: &Elf, data: &ReadCache<File>, table: u64) -> Option<u64> {
    let field = |base: u64, index: u64| pointer(elf, data, base.checked_add(8 * index)?);
    // Since Go 1.26 the table leaves it out. The module's descriptor, which begins with the table's address, has it.
    match elf.section_by_name(".go.module").map(|module| module.address()) {
        Some(module) => field(module, 22).filter(|_| field(module, 0) == Some(table)),
        None => field(table, 3),
    }
}

/// The pointer at an address. Some linkers leave it zero, and give its value only in a relocation.
fn pointer(elf: &Elf, data: &ReadCache<File>, address: u64) -> Option<u64> {
    let bytes = data.read_bytes_at(file_offset(elf, address)?, 8).ok()?;
    match u64::from_le_bytes(*bytes.first_chunk()?) {
        0 => elf.dynamic_relocations()?.find(|(at, _)| *at == address)?.1.addend().try_into().ok(),
        value => Some(value),
    }
}

/// Where a function's body begins, and where it returns. The body follows the stack check, which runs again whenever
/// the stack has had to grow.
///
/// `None` unless the code opens as a Go function with a frame does: a probe amid an instruction would break it.
fn go_offsets(code: &[u8]) -> Option<(u64, Vec<u64>)> {
    let instructions: Vec<_> = Decoder::new(64, code, DecoderOptions::NONE).into_iter().collect();
    let check = instructions
        .windows(2)
        .take(2)
        .find(|pair| (pair[0].mnemonic(), pair[1].mnemonic()) == (Mnemonic::Cmp, Mnemonic::Jbe))?;
    let returns = instructions.iter().filter(|found| found.mnemonic() == Mnemonic::Ret);
    let valid = instructions.iter().all(|instruction| !instruction.is_invalid());
    valid.then(|| (check[1].next_ip(), returns.map(|found| found.ip()).collect()))
}
