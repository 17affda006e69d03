//! `tickwell passwd`.

use std::io::{self, BufRead, IsTerminal, Read};

use anyhow::{Context, Result, ensure};
use argon2::Argon2;
use argon2::password_hash::PasswordHasher;
use console::Term;

use super::text;

/// The longest password in bytes, which leaves it room in a login line.
const MAX_LEN: usize = 1024;

pub fn run() -> Result<()> {
    let interactive = io::stdin().is_terminal() && io::stderr().is_terminal();
    let password = if interactive { ask_twice()? } else { first_line()? };
    ensure!(!password.is_empty(), "the password is empty; give it on standard input");
    ensure!(password.len() <= MAX_LEN, "the password is longer than {MAX_LEN} bytes");
    Ok(text::line(Argon2::default().hash_password(password.as_bytes())?)?)
}

fn ask_twice() -> Result<String> {
    let terminal = Term::stderr();
    let ask = |prompt| terminal.write_str(prompt).and_then(|()| terminal.read_secure_line());
    let password = ask("Password: ")?;
    ensure!(password == ask("Again: ")?, "the two passwords differ");
    Ok(password)
}

fn first_line() -> Result<String> {
    let line = io::stdin().lock().take(2 * MAX_LEN as u64).lines().next().transpose();
    let line = line.context("cannot read the password")?.unwrap_or_default();
    Ok(line.trim_start_matches('\u{feff}').to_owned())
}
