//! Results go to standard output. Progress, notes and errors go to standard error. Progress is a bar on a
//! terminal, and an occasional line in a log.

mod waits;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use jobs::text::show_size;
use quietio::{Error, ErrorKind, Observer, Result};
use serde::Serialize;
use store::{RequestCounter, RequestCounts};

use self::waits::WaitMessages;

const LOG_LINE_INTERVAL: Duration = Duration::from_secs(10);
/// The progress bar's template. The reason why the command is being throttled has its own line, since it
/// would not fit beside the bar.
const BAR: &str = "{prefix} {bar:20} {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}, {eta} left\n{wide_msg}";
const SPINNER: &str = "{prefix} {spinner} {elapsed}";

#[derive(Clone)]
pub struct Console {
    bar: ProgressBar,
    is_terminal: bool,
    shows_progress: bool,
    shows_notes: bool,
    logged_at: Arc<Mutex<Instant>>,
    waits: Arc<WaitMessages>,
    /// Counts the requests to object storage. It stays unset if the command uses no object storage.
    pub requests: Arc<OnceLock<Arc<RequestCounter>>>,
}

impl Console {
    pub fn new() -> Self {
        Console {
            bar: ProgressBar::hidden().with_finish(ProgressFinish::AndClear),
            is_terminal: io::stderr().is_terminal(),
            shows_progress: true,
            shows_notes: true,
            logged_at: Arc::new(Mutex::new(Instant::now())),
            waits: Arc::new(WaitMessages::new()),
            requests: Arc::default(),
        }
    }

    /// Returns this console with progress and notes each turned on or off. Warnings and waits are always
    /// printed.
    pub fn with_verbosity(&self, shows_progress: bool, shows_notes: bool) -> Self {
        Console { shows_progress, shows_notes, ..self.clone() }
    }

    /// Starts the thread that says what the command is waiting for. A command can do without that thread.
    pub fn report_waits(&self) {
        let console = self.clone();
        let watch = move || console.waits.watch(|message| console.line(message));
        let _ = std::thread::Builder::new().spawn(watch);
    }

    pub fn show_requests(&self) {
        if let Some(RequestCounts { total: total @ 1.., reads, writes, lists, deletes }) =
            self.requests.get().map(|it| it.counts())
        {
            self.note(&format!("requests to object storage: {total} (read {reads}, write {writes}, list {lists}, delete {deletes})"));
        }
    }

    pub fn end_progress(&self) {
        self.bar.finish_and_clear();
    }

    /// Prints to standard output. A closed pipe, as with `| head`, is not an error.
    pub fn result(&self, text: impl Display) -> Result<()> {
        self.end_progress();
        match writeln!(io::stdout(), "{text}") {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            outcome => outcome.map_err(|error| unprintable(&error)),
        }
    }

    pub fn json(&self, value: &impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct Counted<T> {
            #[serde(flatten)]
            value: T,
            #[serde(skip_serializing_if = "Option::is_none")]
            requests: Option<RequestCounts>,
        }
        let requests = self.requests.get().map(|counter| counter.counts());
        let text = serde_json::to_string_pretty(&Counted { value, requests });
        self.result(text.map_err(|error| unprintable(&error))?)
    }

    /// Prints a command's result: `fields` if `as_json` is set, and otherwise `lines`.
    pub fn report(&self, as_json: bool, fields: &impl Serialize, lines: &[String]) -> Result<()> {
        if as_json { self.json(fields) } else { self.result(lines.join("\n")) }
    }

    pub fn error(&self, error: &dyn Display) {
        self.line(format_args!("error: {error}"));
    }

    /// Prints to standard error. Write errors are ignored, so that a closed terminal cannot fail a backup.
    pub fn line(&self, text: impl Display) {
        let _ = self.bar.suspend(|| io::stderr().write_all(format!("{text}\n").as_bytes()));
    }

    fn log_progress(&self) {
        let bar = &self.bar;
        let (done, total) = (show_size(bar.position()), show_size(bar.length().unwrap_or(0)));
        let (rate, left) = (show_size(bar.per_sec() as u64), HumanDuration(bar.eta()));
        let progress = format!("{done} of {total}, {rate}/s, {left} left");
        self.line(format!("{}: {progress} {}", bar.prefix(), bar.message()).trim_end());
    }
}

fn unprintable(cause: &dyn Display) -> Error {
    let problem = format!("cannot print the result: {cause}");
    Error::new(ErrorKind::Failed, problem, "check where standard output is redirected")
}

impl Observer for Console {
    fn phase(&self, name: &str, total_bytes: Option<u64>) {
        self.waits.note_phase(self.shows_progress.then_some(name));
        if !self.shows_progress {
            return;
        }
        let template = if total_bytes.is_some() { BAR } else { SPINNER };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        self.bar.set_style(style);
        self.bar.set_prefix(name.to_owned());
        self.bar.set_length(total_bytes.unwrap_or(0));
        self.bar.reset();
        // A rate from a phase's first moment would say nothing.
        *self.logged_at.lock().expect("poisoned mutex") = Instant::now();
        if self.is_terminal {
            self.bar.set_draw_target(ProgressDrawTarget::stderr_with_hz(5));
            self.bar.enable_steady_tick(Duration::from_millis(200));
        } else {
            let size = total_bytes.map_or(String::new(), |total| format!(" {}", show_size(total)));
            self.line(format_args!("{name}{size}"));
        }
    }

    fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        self.waits.note_progress();
        let mut logged_at =
            self.logged_at.lock().expect("a thread panicked while logging progress");
        if self.shows_progress && !self.is_terminal && logged_at.elapsed() >= LOG_LINE_INTERVAL {
            *logged_at = Instant::now();
            self.log_progress();
        }
    }

    fn throttled(&self, reason: Option<&str>) {
        let message = reason.map(|reason| format!("(holding back: {reason})"));
        self.bar.set_message(message.unwrap_or_default());
    }

    fn note(&self, text: &str) {
        if self.shows_notes {
            self.line(format_args!("note: {text}"));
        }
    }

    fn warn(&self, text: &str) {
        self.line(format_args!("warning: {text}"));
    }
}
