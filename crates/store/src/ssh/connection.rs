//! One running ssh process, through which any number of threads send requests at once.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;

use super::protocol::{self, GREETING, Head, Reply, Request};

/// ssh moves more in each step through a larger pipe.
const PIPE_BYTES: i32 = 1 << 20;
const MAX_STDERR_CHARS: usize = 600;

/// Takes a request's reply and its body, or `None` if the connection is lost first.
pub(super) type OnReply = Box<dyn FnOnce(Option<(Reply, Vec<u8>)>) + Send>;

pub(super) struct Connection {
    child: Mutex<Child>,
    input: Mutex<ChildStdin>,
    next_id: AtomicU64,
    /// The requests that await a reply. `None` once the connection is lost.
    waiting: Arc<Mutex<Option<HashMap<u64, OnReply>>>>,
}

impl Connection {
    /// Runs `command`, and opens the repository at `path`. The error is `ConnectionAborted` if ssh itself has failed.
    pub fn open(mut command: Command, path: &str) -> io::Result<Self> {
        let spawned =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child =
            spawned.map_err(|error| io::Error::other(format!("cannot run ssh: {error}")))?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut input, output), errors) = pipes.expect("the child should have pipes");
        for pipe in [input.as_fd(), output.as_fd()] {
            let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES));
        }
        let (said, lines) = mpsc::sync_channel(100);
        std::thread::spawn(move || {
            BufReader::new(errors)
                .split(b'\n')
                .map_while(Result::ok)
                .for_each(|line| drop(said.try_send(line)))
        });
        // If ssh has failed already, the missing greeting tells.
        let _ = input.write_all(GREETING.as_bytes());
        let _ = protocol::write(&mut input, 0, &Request::Open { path: path.into() }, &[]);
        let waiting = Arc::new(Mutex::new(Some(HashMap::new())));
        let connection = Connection {
            child: Mutex::new(child),
            input: Mutex::new(input),
            next_id: 1.into(),
            waiting,
        };
        let mut output = BufReader::with_capacity(64 << 10, output);
        match protocol::read_greeting(&mut output).and_then(|()| protocol::read_head(&mut output)) {
            Ok(Head { message: Reply::Failed(failure), .. }) => {
                return Err(io::Error::new(
                    ErrorKind::InvalidInput,
                    io::Error::from(failure).to_string(),
                ));
            }
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                return Err(connection.why_it_ended(&lines));
            }
            opened => drop(opened?),
        }
        let waiting = Arc::clone(&connection.waiting);
        std::thread::spawn(move || {
            while let Ok((id, reply)) = read_reply(&mut output) {
                let on_reply = waiting.lock().as_mut().and_then(|all| all.remove(&id));
                on_reply
                    .into_iter()
                    .zip([reply])
                    .for_each(|(on_reply, reply)| on_reply(Some(reply)));
            }
            let unanswered = waiting.lock().take();
            unanswered.into_iter().flatten().for_each(|(_, on_reply)| on_reply(None));
        });
        Ok(connection)
    }

    fn why_it_ended(&self, lines: &mpsc::Receiver<Vec<u8>>) -> io::Error {
        let code = self.child.lock().wait().ok().and_then(|status| status.code());
        // A shared login may keep the pipe open.
        let lines = std::iter::from_fn(|| lines.recv_timeout(Duration::from_millis(200)).ok());
        let said = Vec::from_iter(
            lines.map(|it| String::from_utf8_lossy(&it).replace(char::is_control, " ")),
        )
        .join(" ");
        let said = String::from_iter(said.trim().chars().take(MAX_STDERR_CHARS));
        match code {
            None | Some(255) => {
                io::Error::new(ErrorKind::ConnectionAborted, format!("ssh has failed: {said}"))
            }
            Some(_) => io::Error::other(format!(
                "`pgquiet serve` did not start there, as when pgquiet is missing or too old: {said}"
            )),
        }
    }

    pub fn is_lost(&self) -> bool {
        self.waiting.lock().is_none()
    }

    /// Sends a request without waiting for its reply, and returns its id.
    pub fn send(&self, request: &Request, body: &[u8], on_reply: Option<OnReply>) -> u64 {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        if let Some(on_reply) = on_reply {
            let mut waiting = self.waiting.lock();
            let Some(all) = waiting.as_mut() else {
                drop(waiting);
                on_reply(None);
                return id;
            };
            all.insert(id, on_reply);
        }
        if protocol::write(&mut *self.input.lock(), id, request, body).is_err() {
            // The end of the output then fails every request.
            let _ = self.child.lock().kill();
        }
        id
    }

    pub fn call(&self, request: &Request) -> Option<(Reply, Vec<u8>)> {
        let (sender, reply) = mpsc::channel();
        self.send(request, &[], Some(Box::new(move |it| drop(sender.send(it)))));
        reply.recv().ok().flatten()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        let _ = child.kill().and_then(|()| child.wait());
    }
}

fn read_reply(output: &mut impl Read) -> io::Result<(u64, (Reply, Vec<u8>))> {
    let Head { id, message, body_bytes } = protocol::read_head(output)?;
    let mut body = Vec::with_capacity(body_bytes.min(crate::remote_object::REQUEST_BYTES) as usize);
    match output.take(body_bytes).read_to_end(&mut body)? as u64 == body_bytes {
        true => Ok((id, (message, body))),
        false => Err(ErrorKind::UnexpectedEof.into()),
    }
}
