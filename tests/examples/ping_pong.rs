//! usage: ping-pong ROUNDS SIZE
//!
//! Sends 200-byte requests over a pipe to a child that answers each with SIZE bytes, and prints the microseconds of
//! a round. With SIZE 0, a round is one trivial system call. The variable `PACE` is the least microseconds that a round
//! takes.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const REQUEST: usize = 200;
const ID: std::ops::Range<usize> = 22..30;

/// A line of exactly `size` bytes, whose id has eight digits.
fn line(member: &str, size: usize) -> Vec<u8> {
    let head = format!(r#"{{"jsonrpc":"2.0","id":10000000,{member}:{{"name":""#);
    format!("{head}{}\"}}}}\n", "x".repeat(size - head.len() - 4)).into()
}

fn main() -> std::io::Result<()> {
    let numbers: Vec<usize> = std::env::args().skip(1).flat_map(|word| word.parse()).collect();
    let (rounds, size) = match numbers[..] {
        [rounds, size] => (rounds, size),
        _ => return serve(numbers[0]),
    };
    let elapsed = if size == 0 {
        let began = Instant::now();
        (0..rounds).for_each(|_| _ = std::os::unix::process::parent_id());
        began.elapsed()
    } else {
        let mut server = Command::new(std::env::current_exe()?);
        let mut server =
            server.arg(size.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (mut input, mut output) = server.stdin.take().zip(server.stdout.take()).expect("pipes");
        let (mut request, mut reply) =
            (line(r#""method":"tools/call","params""#, REQUEST), vec![0; size]);
        let pace = std::env::var("PACE").ok().and_then(|pace| pace.parse().ok());
        let (pace, began) = (Duration::from_micros(pace.unwrap_or(0)), Instant::now());
        for round in 0..rounds {
            if !pace.is_zero() {
                std::thread::sleep((pace * round as u32).saturating_sub(began.elapsed()));
            }
            write!(&mut request[ID], "{}", 10_000_000 + round)?;
            input.write_all(&request)?;
            output.read_exact(&mut reply)?;
        }
        let elapsed = began.elapsed();
        drop(input);
        server.wait()?;
        elapsed
    };
    println!("{}", elapsed.as_secs_f64() * 1e6 / rounds as f64);
    Ok(())
}

fn serve(size: usize) -> std::io::Result<()> {
    let mut input = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut output = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
    let (mut request, mut reply) = ([0; REQUEST], line(r#""result""#, size));
    while input.read_exact(&mut request).is_ok() {
        reply[ID].copy_from_slice(&request[ID]);
        output.write_all(&reply)?;
    }
    Ok(())
}
