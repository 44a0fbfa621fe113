//! Tells from `/proc` whether a process waits for nothing but its input. The process is neither stopped nor woken.

use syscalls::Sysno;

use crate::live::family::open_file;
use crate::procfs::{link, numbered, text};

/// A process with more threads or descriptors than this is not examined.
const MAX_THREADS: usize = 256;
const MAX_DESCRIPTORS: usize = 256;

#[derive(Debug, PartialEq)]
enum Wait {
    /// In a read of this descriptor.
    Read(u32),
    /// For any of several descriptors, with no time limit.
    Events,
    /// For another thread, with no time limit.
    Thread,
    /// It is running, or waits for something that may end without any input: a timer, a child or a file.
    Other,
}

/// Reads `/proc/PID/task/TID/syscall`, which has the call's number and then its arguments.
fn parse(line: &str) -> Option<Wait> {
    let mut words = line.split_whitespace();
    let call = Sysno::new(words.next()?.parse().ok()?)?;
    let number = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16).ok();
    let arguments: Vec<u64> = words.take(6).map(number).collect::<Option<_>>()?;
    let [first, _, third, fourth, fifth, _] = arguments[..] else { return None };
    // A time limit is either a number of milliseconds, negative for none, or the address of one, null for none.
    Some(match call.name() {
        "read" | "readv" | "recvfrom" | "recvmsg" => Wait::Read(first as u32),
        "poll" if (third as i32) < 0 => Wait::Events,
        "epoll_wait" | "epoll_pwait" if (fourth as i32) < 0 => Wait::Events,
        "ppoll" if third == 0 => Wait::Events,
        "epoll_pwait2" if fourth == 0 => Wait::Events,
        "select" | "pselect6" if fifth == 0 => Wait::Events,
        "futex" if fourth == 0 => Wait::Thread,
        _ => Wait::Other,
    })
}

/// Whether only more bytes on the stream `input` can make the process do anything. False where that cannot be told.
pub fn waits_only_for(pid: u32, input: u64) -> bool {
    let (mut reads, mut has_event_loop) = (false, false);
    for (count, thread) in numbered(pid, "task").enumerate() {
        match text(pid, &format!("task/{thread}/syscall")).as_deref().and_then(parse) {
            _ if count >= MAX_THREADS => return false,
            Some(Wait::Read(fd)) if open_file(pid, fd).is_some_and(|file| file.id == input) => {
                reads = true
            }
            Some(Wait::Events) => has_event_loop = true,
            Some(Wait::Thread) => {}
            _ => return false,
        }
        // A child may be working on the request, and may write the reply itself.
        if text(pid, &format!("task/{thread}/children")).is_none_or(|list| !list.trim().is_empty())
        {
            return false;
        }
    }
    if has_event_loop { !has_other_source(pid) } else { reads }
}

/// Whether the process has a descriptor through which something else could wake its event loop.
fn has_other_source(pid: u32) -> bool {
    let target = |fd: u32| Some(link(pid, format!("fd/{fd}"))?.to_str()?.to_string());
    let all: Vec<_> = numbered(pid, "fd").take(MAX_DESCRIPTORS).filter_map(target).collect();
    let standard: Vec<_> = (0..3).filter_map(target).collect();
    let holds = |name: String| all.contains(&name);
    let is_source = |name: &String| {
        let socket =
            name.strip_prefix("socket:[").and_then(|rest| rest.trim_end_matches(']').parse().ok());
        match socket {
            _ if standard.contains(name) => false,
            // An event loop wakes itself through a socket pair, whose ends are numbered in turn, or through a pipe.
            Some::<u64>(inode) => ![inode.wrapping_sub(1), inode + 1]
                .iter()
                .any(|end| holds(format!("socket:[{end}]"))),
            None if name.starts_with("pipe:") => {
                all.iter().filter(|other| *other == name).count() < 2
            }
            None => {
                name.starts_with("anon_inode:")
                    && !name.contains("[event")
                    && !name.contains("io_uring")
            }
        }
    };
    all.len() == MAX_DESCRIPTORS || all.iter().any(is_source)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_with_a_time_limit_is_not_a_wait_for_input() {
        let line =
            |call: libc::c_long, arguments: &str| format!("{call} {arguments} 0x7ffc 0x7f00\n");
        for (text, expected) in [
            (line(libc::SYS_read, "0x3 0x55 0x2000 0x0 0x0 0x0"), Some(Wait::Read(3))),
            (line(libc::SYS_epoll_pwait, "0xd 0x7f 0x400 0xffffffff 0x0 0x8"), Some(Wait::Events)),
            (line(libc::SYS_epoll_pwait, "0xd 0x7f 0x400 0x3e8 0x0 0x8"), Some(Wait::Other)),
            (line(libc::SYS_futex, "0x55 0x189 0x0 0x0 0x0 0xffffffff"), Some(Wait::Thread)),
            (line(libc::SYS_futex, "0x55 0x189 0x0 0x7ffd 0x0 0xffffffff"), Some(Wait::Other)),
            ("running\n".into(), None),
            ("-1 0x7ffc 0x7f00\n".into(), None),
        ] {
            assert_eq!(parse(&text), expected, "{text}");
        }
    }
}
