//! Containers that are recognised and not read. Scanned as raw bytes they would seem to hold nothing.

/// An offset, the bytes there, what the file then is, and how to get an image from it.
const KNOWN: &[(usize, &[u8], &str, &str)] = &[
    (0, b"KDUMP   ", KDUMP, KDUMP_ADVICE),
    (0, b"DISKDUMP", KDUMP, KDUMP_ADVICE),
    (
        0,
        b"makedumpfile\0",
        "a flattened makedumpfile dump",
        "rearrange it with `makedumpfile -R OUT < FILE`",
    ),
    (0, b"hibr", HIBERFIL, HIBERFIL_ADVICE),
    (0, b"HIBR", HIBERFIL, HIBERFIL_ADVICE),
    (0, b"wake\0", HIBERFIL, HIBERFIL_ADVICE),
    (0, b"WAKE", HIBERFIL, HIBERFIL_ADVICE),
    (0, b"RSTR", HIBERFIL, HIBERFIL_ADVICE),
    (
        4086,
        b"S1SUSPEND",
        "a Linux hibernation image",
        "resume a copy in a virtual machine, and dump its memory",
    ),
    (
        0,
        b"LibvirtQemud",
        "a libvirt saved state",
        "take it again with `virsh dump --memory-only --format elf`",
    ),
    (
        0,
        b"QEVM\0\0\0",
        "a QEMU saved state",
        "load it with `-incoming`, and run `dump-guest-memory` in the monitor",
    ),
    (0, b"EVF\t\r\n\xff\0", "an EWF (E01) image", "export it with `ewfexport -f raw`"),
    (0, b"\x1f\x8b\x08", "a gzip file", "unpack it with `gunzip`"),
    // zlib's header for the small window that LiME uses.
    (0, b"\x38\x8d", "a LiME image taken with `compress=1`", "unpack it with `unpigz <FILE >OUT`"),
    (
        0,
        b"PK\x03\x04",
        "a zip or AFF4 archive",
        "unpack it with `unzip`, or export AFF4 with the tool that wrote it",
    ),
    (0, b"\xfd7zXZ\0", "an xz file", "unpack it with `unxz`"),
    (
        0,
        b"\x28\xb5\x2f\xfd",
        "a zstd file",
        "unpack it with `unzstd`, or `coredumpctl dump -o FILE`",
    ),
    (0, b"\x04\x22\x4d\x18", "an LZ4 file", "unpack it with `unlz4`"),
    (4, b"1AY&SY", "a bzip2 file", "unpack it with `bunzip2`"),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", "unpack it with `7z x`"),
    (0, b"Rar!\x1a\x07", "a RAR archive", "unpack it with `unrar x`"),
];
const KDUMP: &str = "a compressed kdump (makedumpfile) image";
const KDUMP_ADVICE: &str =
    "convert it to ELF with a tool such as `kdump2elf`, or take it again with `makedumpfile -E`";
const HIBERFIL: &str = "a Windows hibernation file";
const HIBERFIL_ADVICE: &str =
    "convert it to a raw image with Hibr2Bin, or Volatility 2's `imagecopy`";

pub fn refusal(head: &[u8]) -> Option<String> {
    let matches = |at: usize, magic| head.get(at..).is_some_and(|rest| rest.starts_with(magic));
    let (.., name, advice) = KNOWN.iter().find(|(at, magic, ..)| matches(*at, *magic))?;
    Some(format!("it is {name}, which is not supported; {advice}"))
}
