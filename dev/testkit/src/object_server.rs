//! Real object stores on loopback, each with one empty bucket and made-up keys.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use crate::installation::default_tools_dir;
use crate::process::WAIT_TIMEOUT;
use crate::{Authority, Cleanup, HttpMock, Run, Scratch, command, gcs, wait_until};

/// The name of the store's only bucket or container.
pub const BUCKET: &str = "backups";
/// The name of MinIO's key for server-side encryption.
pub const KMS_KEY: &str = "dummy-key";
const ACCOUNT: &str = "dummyaccount";
/// The secret key, which Azure requires to be Base64.
const SECRET: &str = "ZHVtbXlzZWNyZXRkdW1teXNlY3JldA==";

const CREATE_CONTAINER: &str = "
    const [port, account, secret, name] = process.argv.slice(1);
    const headers = { 'x-ms-date': new Date().toUTCString(), 'x-ms-version': '2021-12-02' };
    const lines = Object.entries(headers).map(pair => pair.join(':') + '\\n').join('');
    const signed = `PUT${'\\n'.repeat(12)}${lines}/${account}/${account}/${name}\\nrestype:container`;
    const hash = require('crypto').createHmac('sha256', Buffer.from(secret, 'base64')).update(signed);
    headers.authorization = `SharedKey ${account}:${hash.digest('base64')}`;
    fetch(`http://127.0.0.1:${port}/${account}/${name}?restype=container`, { method: 'PUT', headers })
        .then(answer => process.exit(answer.status == 201 ? 0 : 1));";

/// A running MinIO, Azurite or fake-gcs-server, which is killed when this value is dropped.
pub struct ObjectServer {
    scheme: &'static str,
    port: u16,
    child: Child,
    killer: Option<Cleanup>,
    scratch: Scratch,
}

fn program(path: &str) -> PathBuf {
    let path = default_tools_dir().join(path);
    assert!(path.exists(), "there is no {}; run scripts/test, which installs it", path.display());
    path
}

impl ObjectServer {
    /// Starts MinIO, with its data in a temporary folder.
    pub fn minio() -> Self {
        let scratch = Scratch::new();
        Self::start_minio(&scratch.join("data"), scratch)
    }

    /// Starts MinIO, with its data in `folder`.
    pub fn minio_in(folder: &Path) -> Self {
        Self::start_minio(folder, Scratch::new())
    }

    fn start_minio(folder: &Path, scratch: Scratch) -> Self {
        fs::create_dir_all(folder.join(BUCKET)).expect("cannot create the bucket");
        let mut minio = command(program("minio/bin/minio"));
        minio.envs([("MINIO_ROOT_USER", ACCOUNT), ("MINIO_ROOT_PASSWORD", SECRET)]);
        minio.env("MINIO_KMS_SECRET_KEY", format!("{KMS_KEY}:{}=", "A".repeat(43)));
        minio.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]).env("HOME", &*scratch);
        let port = free_port();
        minio.args(["server", "--address", &format!("127.0.0.1:{port}")]).arg(folder);
        Self::start(minio, port, "s3", scratch, "/minio/health/cluster", " 200 ")
    }

    /// Starts Azurite, with its data in memory.
    pub fn azurite() -> Self {
        let (port, node) = (free_port(), || command(program("azurite/bin/node")));
        let mut azurite = node();
        azurite
            .arg(program("azurite/bin/azurite-blob"))
            .env("AZURITE_ACCOUNTS", format!("{ACCOUNT}:{SECRET}"));
        azurite.args(["--blobHost", "127.0.0.1", "--blobPort", &port.to_string()]);
        azurite.args([
            "--inMemoryPersistence",
            "--disableTelemetry",
            "--skipApiVersionCheck",
            "--silent",
        ]);
        let server = Self::start(azurite, port, "az", Scratch::new(), "/", "HTTP/");
        node().args(["-e", CREATE_CONTAINER, &port.to_string(), ACCOUNT, SECRET, BUCKET]).run();
        server
    }

    /// Starts fake-gcs-server, which pgquiet can use only through [`ObjectServer::behind_tls`].
    pub fn fake_gcs() -> Self {
        let (port, scratch) = (free_port(), Scratch::new());
        fs::create_dir_all(scratch.join("data").join(BUCKET)).expect("cannot create the bucket");
        let mut server = command(program("fake-gcs-server/fake-gcs-server"));
        server.args(
            "-scheme http -host 127.0.0.1 -backend memory -data data -log-level error".split(' '),
        );
        server.args(["-port", &port.to_string(), "-public-host", &format!("127.0.0.1:{port}")]);
        Self::start(server, port, "gs", scratch, "/storage/v1/b", " 200 ")
    }

    fn start(
        mut command: Command,
        port: u16,
        scheme: &'static str,
        scratch: Scratch,
        page: &str,
        ready: &str,
    ) -> Self {
        let log = scratch.join("log");
        let output = File::create(&log).expect("cannot create a log");
        command
            .current_dir(&*scratch)
            .stdout(output.try_clone().expect("cannot duplicate a file descriptor"))
            .stderr(output);
        let mut child = command.spawn().expect("cannot start an object store");
        let killer = Some(Cleanup::new(
            r#"kill -KILL "$1""#,
            &[&child.id().to_string() as &dyn AsRef<OsStr>],
        ));
        wait_until("the object store answers", || {
            assert!(
                child.try_wait().is_ok_and(|it| it.is_none()),
                "the object store exited: {:?}",
                fs::read_to_string(&log)
            );
            let mut answer = String::new();
            let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).and_then(|mut socket| {
                socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
                write!(
                    socket,
                    "GET {page} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n"
                )?;
                socket.read_to_string(&mut answer)
            });
            answer.lines().next().is_some_and(|status| status.contains(ready))
        });
        ObjectServer { scheme, port, child, killer, scratch }
    }

    /// The port of 127.0.0.1 on which the server listens.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Returns the URL of a folder in the bucket. `port` is the server's own port, or that of a proxy in
    /// front of it.
    pub fn url(&self, folder: &str, port: u16) -> String {
        let account = if self.scheme == "az" { format!("/{ACCOUNT}") } else { String::new() };
        format!("{}://{BUCKET}/{folder}?endpoint=http://127.0.0.1:{port}{account}", self.scheme)
    }

    /// Returns the service's usual environment variables for credentials: first the key's name, then its
    /// secret.
    pub fn credentials(&self) -> [(&'static str, &'static str); 2] {
        match self.scheme {
            "az" => [("AZURE_STORAGE_ACCOUNT", ACCOUNT), ("AZURE_STORAGE_KEY", SECRET)],
            "gs" => [("CLOUDSDK_CORE_PROJECT", ACCOUNT), ("GOOGLE_OAUTH_ACCESS_TOKEN", SECRET)],
            _ => [("AWS_ACCESS_KEY_ID", ACCOUNT), ("AWS_SECRET_ACCESS_KEY", SECRET)],
        }
    }

    /// Starts an HTTPS server in front of this one. For fake-gcs-server, it also supplies what that lacks.
    pub fn behind_tls(&self, authority: &Authority) -> HttpMock {
        let (port, is_gcs) = (self.port, self.scheme == "gs");
        HttpMock::with_tls(authority, move |request| {
            if is_gcs { gcs::answer(request, port) } else { request.forward(port) }
        })
    }

    /// Runs MinIO's client as the administrator. It knows this server as `store`.
    pub fn mc(&self, arguments: &str) -> String {
        self.mc_as(ACCOUNT, arguments)
    }

    pub fn mc_as(&self, user: &str, arguments: &str) -> String {
        let mut mc = command(program("minio-client/bin/mc"));
        mc.env("MC_HOST_store", format!("http://{user}:{SECRET}@127.0.0.1:{}", self.port));
        mc.current_dir(&*self.scratch).args(["--config-dir", "mc"]).args(arguments.split(' ')).run()
    }

    /// Adds a MinIO user, with the administrator's secret, who may do only these S3 actions.
    pub fn add_user(&self, name: &str, actions: &[&str]) {
        let statement = serde_json::json!({ "Effect": "Allow", "Action": actions, "Resource": ["arn:aws:s3:::*"] });
        let policy = serde_json::json!({ "Version": "2012-10-17", "Statement": [statement] });
        fs::write(self.scratch.join(name), policy.to_string()).expect("cannot write a policy");
        self.mc(&format!("admin user add store {name} {SECRET}"));
        self.mc(&format!("admin policy create store {name} {name}"));
        self.mc(&format!("admin policy attach store {name} --user {name}"));
    }
}

impl Drop for ObjectServer {
    fn drop(&mut self) {
        drop(self.killer.take());
        let _ = self.child.wait();
    }
}

pub(crate) fn free_port() -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("cannot listen");
    listener.local_addr().expect("the listener is bound").port()
}
