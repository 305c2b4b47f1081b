//! A private certificate authority, with one certificate for 127.0.0.1.

use std::path::PathBuf;

use crate::{Run, Scratch, command};

pub struct Authority(Scratch);

impl Authority {
    pub fn generate() -> Self {
        let scratch = Scratch::new();
        let request = |arguments: &str| {
            let fixed = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
            command("openssl")
                .current_dir(&*scratch)
                .args(fixed.split(' ').chain(arguments.split(' ')))
                .run();
        };
        request("-subj /CN=authority -keyout ca.key -out ca.pem");
        request(
            "-subj /CN=store -CA ca.pem -CAkey ca.key -keyout private.key -out public.crt \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        );
        Authority(scratch)
    }

    /// The authority's own certificate, which a client must trust.
    pub fn bundle(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    /// The server's certificate and its key, under the names that MinIO looks for.
    pub fn server_files(&self) -> [PathBuf; 2] {
        ["public.crt", "private.key"].map(|name| self.0.join(name))
    }
}
