//! `status --all`: examines every cluster of pgquiet.toml at once.
//!
//! Each cluster gets a process, not a thread, since a thread that waits for a hung mount may be impossible to
//! kill, and would keep the whole command from exiting.

use std::cmp::Reverse;
use std::io;
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use jobs::health::{Findings, Level, Report, Topic};
use quietio::{Result, Wait};
use serde_json::{Value, json};
use strum::VariantArray;

use super::{fields, headline, repo_label, write_metrics};
use crate::Exit;
use crate::args::health::StatusOfAll;
use crate::commands::describe::{finding_lines, merged, printable};
use crate::commands::table::table;
use crate::process::Process;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

struct ClusterReport {
    name: String,
    repo: String,
    report: Report,
}

pub fn run(args: &StatusOfAll, process: &Process) -> Result<Exit> {
    let (mut clusters, mut running) = (Vec::new(), Vec::new());
    for (name, settings) in &args.clusters {
        let mut report = Report::default();
        match settings {
            Ok(settings) => match Examination::start(args, name, settings.timeout) {
                Ok(examination) => running.push((clusters.len(), examination)),
                Err(error) => report = unknown(format!("cannot start pgquiet: {error}"), RUN_ALONE),
            },
            Err(problem) => {
                let fix = "correct the settings file; until then, other commands may refuse it for every cluster";
                report = unknown(problem.clone(), fix);
            }
        }
        let repo = repo_label(settings.as_ref().ok().map(|it| &it.common.repository.repo));
        // Prometheus drops an empty label.
        let name = if name.is_empty() { "\"\"".into() } else { name.clone() };
        clusters.push(ClusterReport { name, repo, report });
    }
    let mut wait: Option<(usize, Wait)> = None;
    while let Some(&(first, _)) = running.first() {
        if wait.as_ref().is_none_or(|(awaited, _)| *awaited != first) {
            let subject =
                format!("the server and the repository of cluster {:?}", clusters[first].name);
            wait = Some((first, Wait::begin(subject)));
        }
        thread::sleep(POLL_INTERVAL);
        process.interrupt.check()?;
        running.retain_mut(|(index, examination)| {
            let Some((report, messages)) = examination.outcome() else { return true };
            let cluster = &mut clusters[*index];
            for warning in messages.lines().filter_map(|line| line.strip_prefix("warning: ")) {
                process.console.line(printable(&format!("warning: {}: {warning}", cluster.name)));
            }
            cluster.report = report;
            false
        });
    }
    drop(wait);
    clusters.sort_by_key(|cluster| Reverse(cluster.report.findings.level()));

    let mut findings = Findings::default();
    if let Some(path) = &args.prometheus {
        let labelled = (clusters.iter()).map(|it| {
            (&it.report, vec![("cluster", it.name.as_str()), ("repo", it.repo.as_str())])
        });
        write_metrics(Report::metrics(labelled), path, &mut findings);
    }
    let level =
        clusters.iter().map(|it| it.report.findings.level()).fold(findings.level(), Level::max);
    let describe = |it: &ClusterReport| {
        merged(json!({ "cluster": it.name, "repo": it.repo }), fields(&it.report))
    };
    let described = Vec::from_iter(clusters.iter().map(describe));
    let mut lines = table(&Vec::from_iter(clusters.iter().map(row)), 0..0);
    lines.extend(findings.0.iter().flat_map(finding_lines));
    // A Nagios monitor takes whatever follows a `|` for performance data.
    lines.iter_mut().for_each(|line| *line = line.replace('|', "¦"));
    let all = json!({ "status": level, "clusters": described, "findings": findings });
    process.console.report(args.json, &all, &lines)?;
    Ok(Exit::Status(level))
}

fn row(ClusterReport { name, report, .. }: &ClusterReport) -> [String; 3] {
    let more = match report.findings.0.iter().filter(|it| it.level > Level::Ok).count() {
        0 | 1 => String::new(),
        problems => format!(" (and {} more)", problems - 1),
    };
    [report.findings.level().to_string(), printable(name), headline(report) + &more]
}

const RUN_ALONE: &str = "run `pgquiet status` for this cluster alone, with --cluster";

fn unknown(problem: String, fix: &str) -> Report {
    let mut report = Report::default();
    report.findings.add(Level::Unknown, Topic::Repository, problem, fix);
    report
}

/// A child process that examines one cluster.
struct Examination {
    child: Child,
    started_at: Instant,
    timeout: Duration,
    /// The threads that read the child's standard output and standard error.
    readers: Vec<JoinHandle<io::Result<String>>>,
}

impl Examination {
    fn start(args: &StatusOfAll, cluster: &str, timeout: Duration) -> io::Result<Self> {
        let ((output, stdout), (messages, stderr)) = (io::pipe()?, io::pipe()?);
        let read = |pipe| thread::Builder::new().spawn(move || io::read_to_string(pipe));
        let readers = vec![read(output)?, read(messages)?];
        let child = Command::new(std::env::current_exe()?)
            .args(&args.arguments)
            .arg(format!("--only-cluster={cluster}"))
            .stdin(Stdio::null())
            .stdout(stdout)
            .stderr(stderr)
            .spawn()?;
        Ok(Examination { child, started_at: Instant::now(), timeout, readers })
    }

    /// Returns the cluster's report and the child's standard error, or `None` while the child has time left.
    fn outcome(&mut self) -> Option<(Report, String)> {
        if self.readers.iter().all(JoinHandle::is_finished) {
            let mut texts = self.readers.drain(..).map(|it| it.join().ok()?.ok());
            let [output, messages] = [(); 2].map(|()| texts.next().flatten().unwrap_or_default());
            let report = parse(&output).unwrap_or_else(|| {
                let cause = messages.lines().find_map(|line| line.strip_prefix("error: "));
                unknown(cause.unwrap_or("pgquiet ended without a report").into(), RUN_ALONE)
            });
            return Some((report, messages));
        }
        (self.started_at.elapsed() >= self.timeout).then(|| {
            let problem = format!("the server or the repository did not answer within {:?}", self.timeout);
            let fix = format!("{RUN_ALONE}, and add --no-server to see which of the two hangs; if one is only slow, raise --timeout");
            (unknown(problem, &fix), String::new())
        })
    }
}

impl Drop for Examination {
    /// Does not wait for the child, which may not die until its mount answers.
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.try_wait();
    }
}

/// Reads the JSON that `status` prints for one cluster.
fn parse(output: &str) -> Option<Report> {
    const LEVELS: [Level; 4] = [Level::Ok, Level::Warning, Level::Unknown, Level::Critical];
    let (printed, mut findings) =
        (serde_json::from_str::<Value>(output).ok()?, Findings::default());
    for finding in printed["findings"].as_array()? {
        let level = LEVELS.into_iter().find(|it| json!(it) == finding["level"])?;
        let topic = Topic::VARIANTS.iter().find(|it| json!(it) == finding["topic"])?;
        findings.add(level, *topic, finding["problem"].as_str()?, finding["fix"].as_str()?);
    }
    Some(Report { protection: None, findings, figures: serde_json::from_value(printed).ok()? })
}
