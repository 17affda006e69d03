//! The `tickwell` command.

fn main() -> std::process::ExitCode {
    tickwell::run_command_line()
}
