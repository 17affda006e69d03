//! The commands.

/// Runs the command that the process was given.
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
