//! OpenSSH's server on loopback. It runs as the servers' user, who is the only one that can log in.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Child;

use crate::object_server::free_port;
use crate::{Cleanup, Run, Scratch, as_server_user, command, wait_until};

pub struct Sshd {
    port: u16,
    child: Child,
    killer: Option<Cleanup>,
    scratch: Scratch,
}

impl Sshd {
    /// Starts a server whose sessions find their programs in `programs` first.
    pub fn start(programs: &Path) -> Self {
        let (scratch, port) = (Scratch::new(), free_port());
        generate_key(&scratch.join("sshd"));
        let options = [
            format!("ListenAddress=127.0.0.1:{port}"),
            format!("AuthorizedKeysFile={}", scratch.join("authorized").display()),
            format!("SetEnv=PATH={}:/usr/bin:/bin", programs.display()),
            "StrictModes=no".into(),
            "PidFile=none".into(),
            "PermitUserRC=no".into(),
        ];
        let mut sshd = command("/usr/sbin/sshd");
        as_server_user(&mut sshd).args(["-D", "-f", "/dev/null", "-h"]).arg(scratch.join("sshd"));
        sshd.arg("-E").arg(scratch.join("log")).args(options.iter().flat_map(|it| ["-o", it]));
        let child = sshd.spawn().expect("cannot start sshd; run scripts/test, which installs it");
        let killer = Cleanup::new(
            r#"pkill -KILL -P "$1"; kill -KILL "$1""#,
            &[&child.id().to_string() as &dyn AsRef<OsStr>],
        );
        wait_until("sshd listens", || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());
        Sshd { port, child, killer: Some(killer), scratch }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Authorizes a new key, with a forced command unless that is empty. Returns a program that runs ssh with that key
    /// and with none of this machine's settings.
    pub fn add_key(&self, name: &str, forced_command: &str) -> PathBuf {
        let (key, program) = (self.scratch.join(name), self.scratch.join(format!("ssh-{name}")));
        generate_key(&key);
        let public =
            fs::read_to_string(key.with_extension("pub")).expect("cannot read the public key");
        let forced = if forced_command.is_empty() {
            String::new()
        } else {
            format!("restrict,command=\"{forced_command}\" ")
        };
        let file =
            fs::File::options().create(true).append(true).open(self.scratch.join("authorized"));
        write!(file.expect("cannot open the authorized keys"), "{forced}{public}")
            .expect("cannot authorize the key");
        let options = "-F /dev/null -o IdentitiesOnly=yes -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=error";
        // A program that this process had open for writing could not be run while a parallel test forks.
        fs::write(
            key.with_extension("sh"),
            format!("#!/bin/sh\nexec ssh {options} -i {} \"$@\"\n", key.display()),
        )
        .expect("cannot write a script");
        command("cp").arg(key.with_extension("sh")).arg(&program).run();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755))
            .expect("cannot make the script executable");
        program
    }

    pub fn logins(&self) -> usize {
        fs::read_to_string(self.scratch.join("log"))
            .unwrap_or_default()
            .matches("Accepted publickey")
            .count()
    }

    /// Ends every connection abruptly.
    pub fn cut_connections(&self) {
        let script = r#"for child in $(pgrep -P "$0"); do pkill -KILL -P "$child"; kill -KILL "$child"; done 2>/dev/null; true"#;
        command("sh").args(["-c", script, &self.child.id().to_string()]).run();
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        self.cut_connections();
        drop(self.killer.take());
        let _ = self.child.wait();
    }
}

fn generate_key(path: &Path) {
    as_server_user(&mut command("ssh-keygen"))
        .args(["-q", "-t", "ed25519", "-N", "", "-f"])
        .arg(path)
        .run();
}
