use std::os::unix::fs::symlink;
use std::process::Command;

use crate::support::{Process, openmama_bridge, repository};

#[test]
fn the_debian_package_holds_a_working_broker_and_its_files() {
    let dir = tempfile::tempdir().unwrap();
    let bridge = "libmamatickwellimpl.so";
    symlink(env!("CARGO_BIN_EXE_tickwell"), dir.path().join("tickwell")).unwrap();
    symlink(openmama_bridge(), dir.path().join(bridge)).unwrap();
    let mut build = Command::new(repository("packaging/build-deb"));
    // Compressing a debug build would take most of a minute.
    build.arg(dir.path().join("tickwell")).arg(dir.path()).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    let package = Process::spawn(&mut build).finish().success();
    let root = dir.path().join("root");
    let mut unpack = Command::new("dpkg-deb");
    Process::spawn(unpack.args(["--raw-extract", package.trim()]).arg(&root)).finish().success();
    for (path, holds) in [
        ("DEBIAN/control", "Depends: libc6"),
        ("DEBIAN/conffiles", "/etc/tickwell/tickwell.toml"),
        ("usr/lib/systemd/system/tickwell.service", "ExecStart=/usr/bin/tickwell serve"),
        ("usr/share/bash-completion/completions/tickwell", "--solcache-config"),
        ("usr/share/doc/tickwell/uplot.LICENSE", "MIT"),
    ] {
        assert!(std::fs::read_to_string(root.join(path)).unwrap().contains(holds), "{path}");
    }
    assert!(root.join("usr/share/man/man1/tickwell-serve.1.gz").exists());
    assert!(std::fs::read(root.join("usr/lib").join(bridge)).unwrap().starts_with(b"\x7fELF"));
    let mut check = Command::new(root.join("usr/bin/tickwell"));
    check.args(["config", "--config"]).arg(root.join("etc/tickwell/tickwell.toml"));
    assert!(Process::spawn(&mut check).finish().success().contains("/var/lib/tickwell"));
}
