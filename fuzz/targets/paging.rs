#![no_main]

mcptrace_fuzz::target!(PAGING);
