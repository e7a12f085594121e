fn main() -> std::process::ExitCode {
    let launcher = std::env::current_exe().map_or_else(|_| "transfer_bench".into(), Into::into);
    kvferry_bench::main(std::env::args_os(), &[launcher]).into()
}
