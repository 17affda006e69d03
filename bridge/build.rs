//! Keeps the library in memory once it is loaded. OpenMAMA unloads its bridges when it closes, while
//! the program's threads still have destructors to run here.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
