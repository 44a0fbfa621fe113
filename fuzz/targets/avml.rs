#![no_main]

mcptrace_fuzz::target!(AVML);
