fn main() -> std::process::ExitCode {
    kvferry_master::cli::main(std::env::args_os()).into()
}
