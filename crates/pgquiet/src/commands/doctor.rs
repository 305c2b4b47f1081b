use jobs::health::{Level, Report, Topic, doctor};
use jobs::text::count;
use quietio::Result;
use serde_json::json;

use super::describe::finding_lines;
use crate::Exit;
use crate::args::health::Doctor;
use crate::process::{Process, keyring};

pub fn run(args: &Doctor, process: &Process) -> Result<Exit> {
    let (console, checks, context) = (&process.console, &args.checks, process.context(None));
    let open = |location| process.open_at(&context, location, keyring(&args.keys));
    let repository = args.repo.as_ref().map(open).transpose()?;
    let (options, kind) = (checks.options(true, &process.interrupt)?, args.source.kind());
    let Report { findings, protection, .. } =
        doctor(&context, repository.as_deref(), &options, kind, args.pgdata.clone())?;

    let problems: Vec<_> = findings.0.iter().filter(|finding| finding.level > Level::Ok).collect();
    let examined = match (checks.no_server, repository.is_some()) {
        (true, _) => "the repository",
        (false, true) => "the server, the grants, the slots, the archive and the repository",
        (false, false) => {
            "the server, the grants, the slots and the archiver (no --repo was given)"
        }
    };
    let verdict = match problems.len() {
        0 => "nothing is wrong".into(),
        number => count(number as u64, "problem"),
    };
    let mut lines: Vec<_> = findings.0.iter().flat_map(finding_lines).collect();
    lines.extend(protection.iter().map(|it| format!("Protection against this host: {it}.")));
    lines.push(format!("Examined {examined}: {verdict}."));
    let fields =
        json!({ "status": findings.level(), "findings": findings, "protection": protection });
    console.report(args.json, &fields, &lines)?;
    Ok(match problems.iter().any(|finding| finding.topic == Topic::Damage) {
        true => Exit::DamageFound,
        false if problems.is_empty() => Exit::Done,
        false => Exit::Failed,
    })
}
