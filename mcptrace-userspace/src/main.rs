fn main() -> std::process::ExitCode {
    mcptrace::run()
}
