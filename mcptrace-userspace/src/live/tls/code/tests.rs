//! The programs here are assembled by the system's own tools, which also say where each label is.

use std::fs::{self, File};
use std::process::Command;

use object::ReadCache;
use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::protocol::cases;

/// Functions with no table for unwinding. `decoy` holds bytes that read as calls into the middle of `user`.
const SOURCE: &str = r#"
    .intel_syntax noprefix
    .section .rodata
    .fill 600
    path: .asciz "../src/marked.c"
    .text
    .globl _start
    _start: .fill 128, 1, 0x90
        call user
        call five
        call ten
        call forwards
        call decoy
        ud2
    decoy: .byte 0x48, 0xb8, 0xe8
        .long inside - . - 4
        .byte 0, 0, 0
        call inside
        ret
    user: push rbx
        sub rsp, 16
    inside: lea rcx, [rip + path]
        push 66
        pop rdx
        add rsp, 16
        pop rbx
    user_return: ret
    five: xor r9d, r9d
        mov rax, r9
        mov [r8], rax
        jmp user
    ten: push rbp
        mov rbp, rsp
        mov rax, [rbp + 40]
        leave
        ret
    forwards: jmp rax
"#;

fn assemble(source: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("source.s"), source).unwrap();
    let mut gcc = Command::new("gcc");
    gcc.args(["-nostdlib", "-static", "source.s", "-o", "program"]).current_dir(&folder);
    assert!(gcc.status().unwrap().success());
    folder
}

fn with_binary<T>(folder: &TempDir, examine: impl FnOnce(&Binary) -> T) -> Option<T> {
    let file = File::open(folder.path().join("program")).unwrap();
    let data = ReadCache::new(&file);
    Binary::parse(&file, &data).map(|binary| examine(&binary))
}

fn label(binary: &Binary, name: &str) -> u64 {
    use object::{Object, ObjectSymbol};
    binary.elf.symbol_by_name(name).unwrap().address()
}

#[test]
fn a_function_is_found_at_its_start_though_a_call_points_inside_it() {
    with_binary(&assemble(SOURCE), |binary| {
        let [user] = &users_of(binary, &binary.strings_ending("marked.c"))[..] else { panic!() };
        assert_eq!(user.start, label(binary, "user"));
        assert_eq!(user.constants().collect::<Vec<_>>(), [(iced_x86::Register::RDX, 66)]);
        for wrong in [user.start + 1, user.start + 2, label(binary, "inside")] {
            assert!(Function::at(binary, wrong).is_none(), "{wrong:x}");
        }
    })
    .unwrap();
}

#[test]
fn arguments_are_counted_in_registers_and_on_the_stack() {
    with_binary(&assemble(SOURCE), |binary| {
        let count = |name| Function::at(binary, label(binary, name)).unwrap().arguments();
        assert_eq!([count("user"), count("five"), count("ten")], [0, 5, 10]);
    })
    .unwrap();
}

#[test]
fn returns_are_followed_through_a_direct_jump_and_not_through_a_pointer() {
    with_binary(&assemble(SOURCE), |binary| {
        let points = |name| return_points(binary, label(binary, name), false);
        assert_eq!(points("five"), Some([label(binary, "user_return")].into()));
        assert_eq!(points("forwards"), None);
    })
    .unwrap();
}

#[test]
fn a_description_that_fits_twice_finds_nothing() {
    assert_eq!([only(0..0), only(0..1), only(0..2)], [None, Some(0), None]);
}

#[test]
fn a_damaged_program_causes_no_panic() {
    let folder = assemble(SOURCE);
    let path = folder.path().join("program");
    let original = fs::read(&path).unwrap();
    // Most of the file is padding, where a change would show nothing.
    let used: Vec<_> = (0..original.len()).filter(|at| original[*at] != 0).collect();
    let change = (proptest::sample::select(used), 0..8_usize, any::<u8>());
    proptest!(cases::seeded(300), |(changes in proptest::collection::vec(change, 1..8))| {
        let mut bytes = original.clone();
        for (at, further, byte) in changes {
            bytes[(at + further) % original.len()] = byte;
        }
        fs::write(&path, bytes).unwrap();
        with_binary(&folder, |binary| {
            for function in users_of(binary, &binary.strings_ending("marked.c")) {
                function.arguments();
                return_points(binary, function.start, true);
            }
            binary.symbols(["user"]);
        });
    });
}
