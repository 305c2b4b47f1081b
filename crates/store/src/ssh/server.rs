//! `pgquiet serve`: carries out a client's requests within one folder. The client may be hostile.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use quietio::{Reader, WriteWindow};

use super::protocol::{self, GREETING, Head, Reply, Request};
use crate::folder::UPLOAD_FOLDER;
use crate::remote_object::REQUEST_BYTES;
use crate::{FolderStore, Store, Upload, is_valid_name};

const WORKERS: usize = 8;
const MAX_QUEUED_REQUESTS: usize = 1024;
const MAX_UNFINISHED_UPLOADS: usize = 64;
/// The limit on a path from the client, which keeps every file within reach of the paths that the kernel takes.
const MAX_NAME_BYTES: usize = 1024;
const WINDOW_BYTES: u64 = 8 << 20;

pub struct Server {
    /// The folder that the client's repository must be, or be within.
    pub folder: PathBuf,
    /// The folder that a URL means by `~`.
    pub home: Option<PathBuf>,
    /// Whether to refuse to delete or replace any object.
    pub append_only: bool,
}

/// The body of an `Upload` request in a temporary file.
type Received = io::Result<Box<dyn Upload>>;

fn denied(problem: &str) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, problem)
}

/// In a home folder, a file such as `.ssh/rc` or `.bashrc` would give the client a shell.
fn has_hidden_component(path: &Path) -> bool {
    path.iter().any(|it| it.as_encoded_bytes().starts_with(b"."))
}

fn checked(name: &str) -> io::Result<&str> {
    let is_allowed = is_valid_name(name)
        && name.len() <= MAX_NAME_BYTES
        && !has_hidden_component(Path::new(name))
        && name.split('/').next() != Some(UPLOAD_FOLDER);
    is_allowed
        .then_some(name)
        .ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, "no object can have that name"))
}

fn checked_prefix(prefix: &str) -> io::Result<&str> {
    if prefix.is_empty() { Ok(prefix) } else { checked(prefix) }
}

/// Resolves the symbolic links in the part of a path that exists.
fn resolved(path: &Path) -> PathBuf {
    let resolve =
        |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    path.ancestors().find_map(resolve).unwrap_or(path.into())
}

impl Server {
    /// Answers requests until `input` ends.
    pub fn run(&self, input: impl Read, mut output: impl Write + Send) -> io::Result<()> {
        let mut input = BufReader::with_capacity(256 << 10, input);
        output.write_all(GREETING.as_bytes())?;
        output.flush()?;
        protocol::read_greeting(&mut input)?;
        let Head { id, message: Request::Open { path }, body_bytes: 0 } =
            protocol::read_head(&mut input)?
        else {
            return Err(ErrorKind::InvalidData.into());
        };
        let store = match self.root_for(&path) {
            Ok(root) => FolderStore::new(root, Reader::default()),
            Err(error) => {
                return protocol::write(&mut output, id, &Reply::Failed(error.into()), &[]);
            }
        };
        protocol::write(&mut output, id, &Reply::Done(true), &[])?;

        let (output, (queue, requests)) =
            (Mutex::new(output), crossbeam_channel::bounded(MAX_QUEUED_REQUESTS));
        std::thread::scope(|scope| {
            for _ in 0..WORKERS {
                scope.spawn(|| {
                    for (id, request, upload) in &requests {
                        let answer = self.answer(&store, request, upload);
                        let (reply, body) =
                            answer.unwrap_or_else(|it| (Reply::Failed(it.into()), Vec::new()));
                        // If the client has gone, the input ends too.
                        let _ = protocol::write(&mut *output.lock(), id, &reply, &body);
                    }
                });
            }
            let (queue, mut uploads) = (queue, HashMap::<u64, Received>::new());
            while !input.fill_buf()?.is_empty() {
                let Head { id, message, body_bytes } = protocol::read_head(&mut input)?;
                let upload = match &message {
                    Request::Upload { name } if uploads.len() < MAX_UNFINISHED_UPLOADS => {
                        uploads.insert(id, receive(&store, name, &mut input, body_bytes)?);
                        continue;
                    }
                    _ if body_bytes != 0 => return Err(ErrorKind::InvalidData.into()),
                    Request::Finish { upload, .. } | Request::Discard { upload } => {
                        uploads.remove(upload)
                    }
                    _ => None,
                };
                queue.send((id, message, upload)).expect("the workers should outlast the queue");
            }
            Ok(())
        })
    }

    fn root_for(&self, path: &str) -> io::Result<PathBuf> {
        if !is_valid_name(path) || path.len() > MAX_NAME_BYTES {
            return Err(denied(
                "the repository's path is too long, or has a component that is empty, `.` or `..`",
            ));
        }
        let root = match Path::new(path).strip_prefix("~") {
            Ok(rest) => {
                self.home.as_ref().ok_or_else(|| denied("the user has no home folder"))?.join(rest)
            }
            Err(_) => Path::new("/").join(path),
        };
        match resolved(&root).strip_prefix(resolved(&std::path::absolute(&self.folder)?)) {
            Ok(below) if self.append_only && has_hidden_component(below) => Err(denied(
                "with this key, no folder in the repository's path may begin with a dot",
            )),
            Ok(_) => Ok(root),
            Err(_) => Err(denied(&format!("this key is confined to the folder {:?}", self.folder))),
        }
    }

    fn answer(
        &self,
        store: &FolderStore,
        request: Request,
        upload: Option<Received>,
    ) -> io::Result<(Reply, Vec<u8>)> {
        let done = |outcome: crate::Result<()>| outcome.map(|()| true);
        let outcome = match request {
            Request::IsEmpty => store.is_empty(),
            Request::Read { name, offset, length } => {
                let object = store.open(checked(&name)?).map_err(|it| it.cause)?;
                let (object_size, length) = (object.size(), length.min(REQUEST_BYTES));
                let offset = offset.unwrap_or(object_size.saturating_sub(length)).min(object_size);
                let bytes = object.read(offset, length as usize).map_err(|it| it.cause)?;
                return Ok((
                    Reply::Read {
                        object_size,
                        stored_at: object.stored_at().unwrap_or_default(),
                        offset,
                    },
                    bytes,
                ));
            }
            Request::List { prefix } => {
                let objects = store.list(checked_prefix(&prefix)?).map_err(|it| it.cause)?;
                return Ok((
                    Reply::Done(true),
                    postcard::to_stdvec(&objects).map_err(io::Error::other)?,
                ));
            }
            Request::Finish { may_replace, .. } => match upload.ok_or(ErrorKind::InvalidInput)?? {
                upload if may_replace && !self.append_only => done(upload.finish_replacing()),
                upload => match upload.finish() {
                    Ok(false) if may_replace => {
                        return Err(denied("this key may only add to the repository"));
                    }
                    outcome => outcome,
                },
            },
            Request::Discard { .. } => Ok(true),
            Request::Delete { name } if self.append_only => match store.has(checked(&name)?) {
                Ok(true) => return Err(denied("this key may only add to the repository")),
                outcome => outcome,
            },
            Request::Delete { name } => done(store.delete(checked(&name)?)),
            Request::MakeDurable { prefix } => done(store.make_durable(checked_prefix(&prefix)?)),
            Request::RemoveEmptyPrefix { .. } if self.append_only => Ok(false),
            Request::RemoveEmptyPrefix { prefix } => {
                store.remove_empty_prefix(checked(&prefix)?);
                Ok(true)
            }
            Request::DiscardAbandonedUploads => done(store.discard_abandoned_uploads()),
            Request::Open { .. } | Request::Upload { .. } => {
                return Err(ErrorKind::InvalidInput.into());
            }
        };
        Ok((Reply::Done(outcome.map_err(|it| it.cause)?), Vec::new()))
    }
}

/// Writes an upload's bytes to a temporary file as they arrive. The outer error is the connection's.
fn receive(
    store: &FolderStore,
    name: &str,
    input: &mut impl Read,
    mut length: u64,
) -> io::Result<Received> {
    let create =
        |name| store.create(name, Arc::new(WriteWindow::new(WINDOW_BYTES))).map_err(|it| it.cause);
    let (mut upload, mut buffer) =
        (checked(name).and_then(create), vec![0; length.min(1 << 20) as usize]);
    while length > 0 {
        let piece = &mut buffer[..length.min(1 << 20) as usize];
        input.read_exact(piece)?;
        length -= piece.len() as u64;
        upload =
            upload.and_then(|mut it| it.append(piece).map(|()| it).map_err(|error| error.cause));
    }
    Ok(upload)
}
