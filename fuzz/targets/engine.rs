#![no_main]

mcptrace_fuzz::target!(ENGINE);
