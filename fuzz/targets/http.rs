#![no_main]

mcptrace_fuzz::target!(HTTP);
