#![no_main]

mcptrace_fuzz::target!(FRAMING);
