fn main() -> std::process::ExitCode {
    let launcher = std::env::current_exe().map_or_else(|_| "kvferry".into(), Into::into);
    kvferry_tools::main(std::env::args_os(), &[launcher]).into()
}
