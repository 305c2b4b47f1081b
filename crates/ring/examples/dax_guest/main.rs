//! The program that `scripts/test-dax` runs at each boot of its virtual machine.
//!
//! It checks the rings against what the boot before acknowledged, and then appends until the
//! machine is killed.

mod checks;
mod load;

use std::path::Path;

use ring::{Medium, Ring};

const RING_BYTES: u64 = 4 << 20;

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [dax_folder, plain_folder, last_output] = &arguments[..] else {
        panic!("usage: dax_guest DAX_FOLDER PLAIN_FOLDER LAST_OUTPUT");
    };
    let [dax_folder, plain_folder] = [dax_folder, plain_folder].map(Path::new);
    let last_output = std::fs::read_to_string(last_output).unwrap();

    let places = [(dax_folder, Medium::PersistentMemory), (plain_folder, Medium::BlockDevice)];
    let rings = places.map(|(folder, medium)| {
        let (ring, found) = Ring::open(&folder.join("ring"), RING_BYTES).unwrap();
        assert_eq!(ring.medium(), medium);
        if !last_output.is_empty() {
            load::verify(&ring, &found, &last_output);
        }
        ring
    });
    if last_output.is_empty() {
        checks::only_a_block_device_needs_system_calls(dax_folder, plain_folder);
        checks::a_copy_works_on_the_other_medium(dax_folder, plain_folder);
    }
    load::run(&rings);
}

/// The child exits when `body` returns.
fn fork(body: impl FnOnce()) -> rustix::process::Pid {
    // SAFETY: this program has one thread.
    match unsafe { libc::fork() } {
        0 => {
            body();
            // SAFETY: ends the process, with no other system call.
            unsafe { libc::_exit(0) }
        }
        pid => rustix::process::Pid::from_raw(pid.max(0)).expect("cannot fork"),
    }
}

fn payload(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut bytes = vec![0; random.usize(..16_000) >> random.u32(..4)];
    random.fill(&mut bytes);
    bytes
}
