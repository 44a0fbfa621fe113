#![no_main]

mcptrace_fuzz::target!(ELF);
