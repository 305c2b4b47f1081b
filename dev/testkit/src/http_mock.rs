//! An HTTP or HTTPS server on loopback whose answers a test computes, and which may pass requests on to a real server.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::Authority;

/// A request or a response.
#[derive(Debug, Clone, Default)]
pub struct HttpMessage {
    /// The request line or the status line.
    pub line: String,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl HttpMessage {
    pub fn response(status: u16, body: impl Into<String>) -> Self {
        HttpMessage {
            line: format!("HTTP/1.1 {status} "),
            headers: BTreeMap::new(),
            body: body.into().into(),
        }
    }

    /// An error as S3 reports it.
    pub fn refusal(status: u16, code: &str) -> Self {
        HttpMessage::response(status, format!("<Error><Code>{code}</Code></Error>"))
    }

    pub fn with_header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// A header's value, or nothing.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// Sends this request to a server on loopback, and returns its response.
    pub fn forward(&self, port: u16) -> HttpMessage {
        let exchange = || {
            let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
            // A response to HTTP/1.0 is never chunked. A server may answer before it has read the body.
            let _ = HttpMessage { line: self.line.replace("HTTP/1.1", "HTTP/1.0"), ..self.clone() }
                .write(&mut server, false);
            let mut input = BufReader::new(server);
            let mut response = HttpMessage::read_head(&mut input)?;
            let _ = input.read_to_end(&mut response.body);
            io::Result::Ok(response)
        };
        exchange().unwrap_or_else(|_| HttpMessage::refusal(502, "BadGateway"))
    }

    fn read_head(input: &mut impl BufRead) -> io::Result<Self> {
        let mut lines = input.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let line = lines.next().ok_or(io::ErrorKind::UnexpectedEof)?;
        let header = |line: String| {
            line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().into()))
        };
        Ok(HttpMessage { line, headers: lines.filter_map(header).collect(), body: Vec::new() })
    }

    fn write(mut self, output: &mut impl Write, is_reply_to_head: bool) -> io::Result<()> {
        self.headers.insert("connection".into(), "close".into());
        if !is_reply_to_head && (!self.body.is_empty() || self.line.starts_with("HTTP")) {
            self.headers.insert("content-length".into(), self.body.len().to_string());
        }
        let headers = String::from_iter(
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")),
        );
        output.write_all(
            &[
                format!("{}\r\n{headers}\r\n", self.line).as_bytes(),
                if is_reply_to_head { &[] } else { &self.body },
            ]
            .concat(),
        )?;
        output.flush()
    }
}

/// A server that listens on a free port of 127.0.0.1 until it is dropped.
pub struct HttpMock {
    port: u16,
    scheme: &'static str,
    closed: Arc<AtomicBool>,
}

impl HttpMock {
    pub fn start(answer: impl Fn(HttpMessage) -> HttpMessage + Send + Sync + 'static) -> Self {
        HttpMock::listen(None, answer)
    }

    pub fn with_tls(
        authority: &Authority,
        answer: impl Fn(HttpMessage) -> HttpMessage + Send + Sync + 'static,
    ) -> Self {
        let [certificate, key] = authority.server_files();
        let chain =
            vec![CertificateDer::from_pem_file(certificate).expect("cannot read the certificate")];
        let key = PrivateKeyDer::from_pem_file(key).expect("cannot read the key");
        let builder = ServerConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let config = builder
            .with_safe_default_protocol_versions()
            .expect("no version of TLS")
            .with_no_client_auth()
            .with_single_cert(chain, key);
        HttpMock::listen(Some(Arc::new(config.expect("the key does not fit"))), answer)
    }

    fn listen(
        tls: Option<Arc<ServerConfig>>,
        answer: impl Fn(HttpMessage) -> HttpMessage + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("cannot listen");
        let port = listener.local_addr().expect("the listener is bound").port();
        let mock = HttpMock {
            port,
            scheme: if tls.is_some() { "https" } else { "http" },
            closed: Arc::default(),
        };
        let (closed, answer) = (Arc::clone(&mock.closed), Arc::new(answer));
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !closed.load(Ordering::SeqCst))
            {
                let (tls, answer) = (tls.clone(), Arc::clone(&answer));
                let _ = client.set_nodelay(true);
                thread::spawn(move || match tls.map(ServerConnection::new) {
                    Some(tls) => {
                        serve(StreamOwned::new(tls.expect("cannot begin TLS"), client), &*answer)
                    }
                    None => serve(client, &*answer),
                });
            }
        });
        mock
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("{}://127.0.0.1:{}", self.scheme, self.port)
    }
}

impl Drop for HttpMock {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::SeqCst);
        // A connection wakes the listening thread, which then sees the flag.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

/// A request that is broken off gets no answer.
fn serve(
    client: impl Read + Write,
    answer: &impl Fn(HttpMessage) -> HttpMessage,
) -> io::Result<()> {
    let mut input = BufReader::new(client);
    let mut request = HttpMessage::read_head(&mut input)?;
    request.body = vec![0; request.header("content-length").parse().unwrap_or(0)];
    input.read_exact(&mut request.body)?;
    let is_head = request.line.starts_with("HEAD");
    answer(request).write(input.get_mut(), is_head)
}
