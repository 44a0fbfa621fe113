//! Joins a check of `mcptrace::fuzzing` to libFuzzer.

/// Defines a fuzzer that first writes its seeds to `corpus/NAME`, and its dictionary to `corpus/NAME.dict`.
#[macro_export]
macro_rules! target {
    ($target:ident) => {
        libfuzzer_sys::fuzz_target!(
            init: {
                let corpus = concat!(env!("CARGO_MANIFEST_DIR"), "/corpus/", env!("CARGO_BIN_NAME"));
                mcptrace::fuzzing::$target.plant(corpus.as_ref()).expect(corpus);
            },
            |input: &[u8]| {
                mcptrace::fuzzing::$target.run(input);
            }
        );
    };
}
