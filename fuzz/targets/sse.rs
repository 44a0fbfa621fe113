#![no_main]

mcptrace_fuzz::target!(SSE);
