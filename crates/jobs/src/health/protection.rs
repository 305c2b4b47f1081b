//! What `doctor` says about how far the backups would survive if this host were taken over.

use jiff::Timestamp;
use repo::Repository;
use repo::protection::{Protection, Versions};
use store::ConditionalWrites;

use crate::health::Level::{Ok as Advice, Unknown, Warning};
use crate::health::{Findings, Topic};

const LOCK_THE_BUCKET: &str = "for more, use a bucket with Object Lock and a default retention";
const ONLY_ADD: &str = "give the database host credentials that can only add, or an ssh key that is confined by `pgquiet serve --append-only`";

/// Returns one sentence on what this user can do to the backups, and adds a finding for each weakness.
pub(super) fn check(repository: &Repository, findings: &mut Findings) -> Option<String> {
    let protection = repository
        .protection()
        .map_err(|error| findings.add_error(Unknown, Topic::Repository, &error.into()))
        .ok()?;
    let Some(Protection { conditional_writes, may_change, versions, unreadable_settings }) =
        protection
    else {
        return Some(
            "none: whoever can write to the repository's folder can delete the backups".into(),
        );
    };
    let mut add =
        |level, problem: &str, fix: &str| findings.add(level, Topic::Repository, problem, fix);
    if conditional_writes != ConditionalWrites::Atomic {
        let problem = "the store has no reliable conditional writes, so two servers that store the same WAL file within the same moment may both succeed";
        add(
            Advice,
            problem,
            "let only one server archive at a time, with archive_mode = on rather than always",
        );
    }
    if let Some(error) = unreadable_settings {
        let problem =
            format!("it is unknown whether the bucket keeps or locks versions: {}", error.cause);
        add(
            Advice,
            &problem,
            "run `pgquiet doctor` with the credentials of `pgquiet expire`, which need s3:GetBucketVersioning, s3:GetBucketObjectLockConfiguration and s3:GetObjectRetention",
        );
    }
    let rights = if may_change {
        "these credentials can delete or overwrite objects"
    } else {
        "these credentials can only add"
    };
    let kept = match versions {
        Some(Versions { retention: Some(retention), locked_until, .. }) => {
            let fix = "run `pgquiet expire` every day, with credentials that may extend locks";
            let until = locked_until.unwrap_or(Timestamp::now() + retention.period);
            if until <= Timestamp::now() {
                add(Warning, "objects that the backups need are not locked", fix);
                "the bucket locks new objects, but the oldest are NOT locked".into()
            } else {
                let until_text = until.strftime("%F %T UTC");
                if until < Timestamp::now() + retention.period / 2 {
                    add(
                        Warning,
                        &format!(
                            "the locks on the oldest objects end at {until_text}, and are not being extended"
                        ),
                        fix,
                    );
                }
                let who = if retention.mode == "COMPLIANCE" {
                    "nobody"
                } else {
                    "only a user who may bypass governance retention"
                };
                format!("{who} can destroy the backups until {until_text}")
            }
        }
        Some(Versions { may_delete: true, .. }) => {
            add(
                Advice,
                "these credentials can delete the bucket's versions, and so the backups",
                "deny them s3:DeleteObjectVersion",
            );
            "the bucket keeps versions, but these credentials can delete those too".into()
        }
        Some(_) => {
            add(
                Advice,
                "the bucket's versions are not locked, so an administrator or a lifecycle rule can delete them",
                LOCK_THE_BUCKET,
            );
            "the bucket keeps the earlier versions, which --as-of reads".into()
        }
        None if may_change => {
            add(
                Advice,
                "whoever takes over a host with these credentials can destroy the backups",
                ONLY_ADD,
            );
            "no earlier versions are known to be kept".into()
        }
        None => "other credentials can delete the backups".to_owned(),
    };
    Some(format!("{rights}; {kept}"))
}
