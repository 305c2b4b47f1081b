//! One libpq connection. All calls into C are in this file.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use pq_sys as pq;
use pq_sys::ExecStatusType as Status;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Error, Result, Row, Rows};

const STOP_POLL: Duration = Duration::from_millis(50);

/// Where to connect, as libpq keywords. Later ones override earlier ones, and the first `dbname`
/// may be a connection string or URI. It may hold a password, so it has no `Debug`.
#[derive(Clone, Default)]
pub struct Target(Vec<(&'static CStr, Vec<u8>)>);

impl Target {
    pub fn with(mut self, keyword: &'static CStr, value: impl Into<Vec<u8>>) -> Self {
        self.0.push((keyword, value.into()));
        self
    }

    /// The same server with a database name that is taken literally.
    pub fn with_database(self, name: &[u8]) -> Self {
        // libpq expands only the first `dbname`, so there must be one before ours.
        self.with(c"dbname", "postgres").with(c"dbname", name)
    }
}

pub struct Connection {
    raw: NonNull<pq::PGconn>,
    stop: Arc<AtomicBool>,
}

// SAFETY: libpq lets a connection move between threads if only one uses it at a time.
unsafe impl Send for Connection {}

pub(crate) enum CopyData {
    Bytes(Vec<u8>),
    NotYet,
    Ended,
}

/// # Safety
/// `text` is null or a live C string.
unsafe fn owned_text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: by the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().trim_end().to_owned()
}

fn c_string(bytes: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(bytes)
        .map_err(|_| Error::Connect("a value for the server contains a NUL byte".into()))
}

/// libpq's default would print notices to standard error.
unsafe extern "C" fn ignore_notice(_: *mut c_void, _: *const c_char) {}

impl Connection {
    /// libpq's connect cannot be interrupted, so it runs on a thread that can be left behind.
    pub fn open(target: &Target, stop: Arc<AtomicBool>) -> Result<Self> {
        let (sender, connected) = mpsc::channel();
        let (target, flag) = (target.clone(), Arc::clone(&stop));
        std::thread::spawn(move || sender.send(Connection::open_blocking(&target, flag)).is_ok());
        while !stop.load(Ordering::Relaxed) {
            match connected.recv_timeout(STOP_POLL) {
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                outcome => return outcome.expect("the thread sends before it ends"),
            }
        }
        Err(Error::Interrupted)
    }

    fn open_blocking(target: &Target, stop: Arc<AtomicBool>) -> Result<Self> {
        // A dead peer must not leave us waiting for hours. The user's own settings come later and win.
        let defaults = Target::default()
            .with(c"fallback_application_name", "pgquiet")
            .with(c"keepalives_idle", "30")
            .with(c"keepalives_interval", "10")
            .with(c"keepalives_count", "6");
        let settings = || defaults.0.iter().chain(&target.0);
        let values =
            settings().map(|(_, value)| c_string(value.clone())).collect::<Result<Vec<_>>>()?;
        let keywords: Vec<_> =
            settings().map(|(keyword, _)| keyword.as_ptr()).chain([ptr::null()]).collect();
        let pointers: Vec<_> =
            values.iter().map(|value| value.as_ptr()).chain([ptr::null()]).collect();
        // SAFETY: both arrays end in null, and their strings outlive the call.
        let raw = unsafe { pq::PQconnectdbParams(keywords.as_ptr(), pointers.as_ptr(), 1) };
        let raw = NonNull::new(raw).ok_or_else(|| Error::Connect("out of memory".into()))?;
        let connection = Connection { raw, stop };
        // SAFETY: here and below, `raw` is a live connection until `drop`.
        unsafe {
            if pq::PQstatus(raw.as_ptr()) != pq::ConnStatusType::CONNECTION_OK {
                return Err(Error::Connect(connection.last_error()));
            }
            pq::PQsetNoticeProcessor(raw.as_ptr(), Some(ignore_notice), ptr::null_mut());
        }
        Ok(connection)
    }

    /// `target` narrowed to the one host that this connection reached.
    pub fn pinned(&self, target: &Target) -> Target {
        let raw = self.raw.as_ptr();
        // SAFETY: the connection is live, and owns the strings.
        let [host, address, port] = unsafe {
            [pq::PQhost(raw), pq::PQhostaddr(raw), pq::PQport(raw)].map(|text| owned_text(text))
        };
        target.clone().with(c"host", host).with(c"hostaddr", address).with(c"port", port)
    }

    pub fn server_version_num(&self) -> u32 {
        // SAFETY: the connection is live.
        unsafe { pq::PQserverVersion(self.raw.as_ptr()) as u32 }
    }

    /// Runs one statement. Parameters travel apart from it, so they stay text.
    pub fn query(&mut self, sql: &str, parameters: &[&str]) -> Result<Rows> {
        let sql = c_string(sql)?;
        let values = parameters.iter().map(|&value| c_string(value)).collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = values.iter().map(|value| value.as_ptr()).collect();
        let (raw, count) = (self.raw.as_ptr(), pointers.len() as c_int);
        // SAFETY: the connection is live, and the strings outlive the call.
        let sent = unsafe {
            if parameters.is_empty() {
                // Replication connections know only the simple protocol.
                pq::PQsendQuery(raw, sql.as_ptr())
            } else {
                pq::PQsendQueryParams(
                    raw,
                    sql.as_ptr(),
                    count,
                    ptr::null(),
                    pointers.as_ptr(),
                    ptr::null(),
                    ptr::null(),
                    0,
                )
            }
        };
        if sent == 0 {
            return Err(self.lost());
        }
        self.finish_command()
    }

    /// Collects the answer to the command under way: its last rows, or its first error.
    pub(crate) fn finish_command(&mut self) -> Result<Rows> {
        let mut outcome = Ok(Rows::default());
        loop {
            // SAFETY: the connection is live.
            while unsafe { pq::PQisBusy(self.raw.as_ptr()) } == 1 {
                if let Err(error) = self.receive(STOP_POLL) {
                    // A server's last words say more than the closed socket does.
                    return outcome.and(Err(error));
                }
            }
            // SAFETY: the connection is live.
            let Some(answer) =
                NonNull::new(unsafe { pq::PQgetResult(self.raw.as_ptr()) }).map(Answer)
            else {
                return outcome;
            };
            match answer.status() {
                Status::PGRES_COPY_BOTH | Status::PGRES_COPY_IN | Status::PGRES_COPY_OUT => {
                    return outcome;
                }
                Status::PGRES_TUPLES_OK => outcome = outcome.map(|_| answer.rows()),
                Status::PGRES_COMMAND_OK => {}
                _ => outcome = outcome.and(Err(answer.error())),
            }
        }
    }

    /// Waits up to `timeout` for input, and takes it in.
    pub(crate) fn receive(&mut self, timeout: Duration) -> Result<()> {
        if self.stop.load(Ordering::Relaxed) {
            return Err(Error::Interrupted);
        }
        // SAFETY: the connection is live.
        let socket = unsafe { pq::PQsocket(self.raw.as_ptr()) };
        if socket < 0 {
            return Err(self.lost());
        }
        // SAFETY: libpq keeps the socket open until we call it again.
        let socket = unsafe { BorrowedFd::borrow_raw(socket) };
        let timeout = Timespec::try_from(timeout.min(STOP_POLL)).expect("a short time fits");
        // A signal or a time-out only means that there may be nothing to take.
        let _ = rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&timeout));
        // SAFETY: the connection is live.
        if unsafe { pq::PQconsumeInput(self.raw.as_ptr()) } == 1 {
            Ok(())
        } else {
            Err(self.lost())
        }
    }

    pub(crate) fn copy_data(&mut self) -> Result<CopyData> {
        let mut data = ptr::null_mut();
        // SAFETY: the connection is live. A positive length comes with a buffer of that length,
        // which is ours to free.
        unsafe {
            match pq::PQgetCopyData(self.raw.as_ptr(), &mut data, 1) {
                0 => Ok(CopyData::NotYet),
                -1 => Ok(CopyData::Ended),
                ..-1 => Err(self.lost()),
                length => {
                    let bytes =
                        std::slice::from_raw_parts(data.cast::<u8>(), length as usize).to_vec();
                    pq::PQfreemem(data.cast());
                    Ok(CopyData::Bytes(bytes))
                }
            }
        }
    }

    pub(crate) fn send_copy_data(&mut self, bytes: &[u8]) -> Result<()> {
        let raw = self.raw.as_ptr();
        // SAFETY: the connection is live, and libpq copies the bytes.
        let sent = unsafe {
            pq::PQputCopyData(raw, bytes.as_ptr().cast(), bytes.len() as c_int) == 1
                && pq::PQflush(raw) == 0
        };
        if sent { Ok(()) } else { Err(self.lost()) }
    }

    fn last_error(&self) -> String {
        // SAFETY: the connection is live, and owns the string.
        unsafe { owned_text(pq::PQerrorMessage(self.raw.as_ptr())) }
    }

    fn lost(&self) -> Error {
        Error::Lost(self.last_error())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let raw = self.raw.as_ptr();
        // SAFETY: the connection is live until the last call, and the cancel handle until it is freed.
        unsafe {
            // A backend waiting for a checkpoint would not notice the closed socket for minutes,
            // and would keep its replication slot until then.
            if pq::PQisBusy(raw) == 1 {
                let (cancel, mut reason) = (pq::PQgetCancel(raw), [0; 256]);
                pq::PQcancel(cancel, reason.as_mut_ptr(), reason.len() as c_int);
                pq::PQfreeCancel(cancel);
            }
            pq::PQfinish(raw);
        }
    }
}

struct Answer(NonNull<pq::PGresult>);

impl Answer {
    fn status(&self) -> Status {
        // SAFETY: here and below, the result is live until `drop`.
        unsafe { pq::PQresultStatus(self.0.as_ptr()) }
    }

    fn rows(&self) -> Rows {
        let raw = self.0.as_ptr();
        // SAFETY: the result is live, the indexes are within it, and each value has its stated length.
        unsafe {
            let value = |row, column| {
                let length = pq::PQgetlength(raw, row, column) as usize;
                (pq::PQgetisnull(raw, row, column) == 0).then(|| {
                    std::slice::from_raw_parts(
                        pq::PQgetvalue(raw, row, column).cast::<u8>(),
                        length,
                    )
                    .to_vec()
                })
            };
            let row = |row| Row((0..pq::PQnfields(raw)).map(|column| value(row, column)).collect());
            Rows((0..pq::PQntuples(raw)).map(row).collect())
        }
    }

    fn error(&self) -> Error {
        // SAFETY: the result is live, and owns the string.
        let field =
            |code: u8| unsafe { owned_text(pq::PQresultErrorField(self.0.as_ptr(), code.into())) };
        let (sqlstate, message, hint) = (field(b'C'), field(b'M'), field(b'H'));
        if sqlstate.is_empty() {
            // SAFETY: as above.
            return Error::Lost(unsafe { owned_text(pq::PQresultErrorMessage(self.0.as_ptr())) });
        }
        let message = if hint.is_empty() { message } else { format!("{message} ({hint})") };
        Error::Refused { sqlstate, message }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        // SAFETY: the result is ours, and is not used again.
        unsafe { pq::PQclear(self.0.as_ptr()) }
    }
}
