//! Links the development build at a fixed address. The tests start it tens of thousands of times, and relocating an
//! unoptimized binary takes half of the time of a short command.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("PROFILE").as_deref() == Ok("debug") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
