//! Stores an object only if its name is free, with or without the service's help.
//!
//! Some services refuse the header of a conditional write, some ignore it, and some check it apart from the write, so
//! that two racing writers both succeed. Only a race shows the last kind. Its verdict is kept in the bucket.

use std::time::Duration;

use futures_util::future::{join, join_all};
use http::StatusCode;
use object_store::PutPayload;

use super::client::{Client, Put};
use super::failure::Failure;
use crate::Result;

/// The names of the objects that test the service begin with this.
pub(crate) const TRIAL: &str = "conditional-write-trial";
const VERDICT: &str = "conditional-write-trial.verdict";
const ATOMIC: &str = "atomic\n";
const RACES: usize = 3;
const WRITERS: usize = 6;
const MAX_CONFLICTS: u32 = 8;

/// What a service does with a write that is to fail if the object exists.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ConditionalWrites {
    /// No trial has let two writers succeed.
    Atomic,
    /// The service takes the request, but may overwrite the object.
    Unreliable,
    Refused,
}

impl Client {
    pub(super) fn find_conditional_writes(&self) -> Result<ConditionalWrites> {
        let put = |name, text: &'static str| Put::conditional(name, PutPayload::from(text));
        let failed = |failure| self.failed("write", TRIAL, failure);
        self.runtime().block_on(async {
            // The bucket may have been copied from another service with its verdict, so one write is always tried.
            let (first, second) = (put(TRIAL, "\n"), put(TRIAL, "\n"));
            let is_overwritten = async {
                match self.put(&first).await {
                    Err(failure) if failure.is_name_taken() => Ok(false),
                    Err(failure) if !failure.is_denied() => Err(failure),
                    _ => self.put_conditionally(&second).await,
                }
            };
            match join(is_overwritten, self.get(VERDICT, None, None)).await {
                (Err(failure), _) if failure.has_status(StatusCode::NOT_IMPLEMENTED) => {
                    Ok(ConditionalWrites::Refused)
                }
                (Err(failure), _) => Err(failed(failure)),
                (Ok(true), _) => Ok(ConditionalWrites::Unreliable),
                (Ok(false), Ok(verdict)) if verdict.chunks.concat() == ATOMIC.as_bytes() => {
                    Ok(ConditionalWrites::Atomic)
                }
                (Ok(false), Ok(_)) => Ok(ConditionalWrites::Unreliable),
                (Ok(false), Err(error)) if !error.is_not_found() => Err(error),
                (Ok(false), Err(_)) => {
                    let is_atomic = self.race().await.map_err(failed)?;
                    let verdict = put(VERDICT, if is_atomic { ATOMIC } else { "unreliable\n" });
                    self.put_conditionally(&verdict).await.map_err(failed)?;
                    Ok(if is_atomic {
                        ConditionalWrites::Atomic
                    } else {
                        ConditionalWrites::Unreliable
                    })
                }
            }
        })
    }

    /// Lets several writers race for each of a few new names, and returns whether each race had one winner.
    async fn race(&self) -> std::result::Result<bool, Failure> {
        // Names that an interrupted trial has left would have no winner, and prove nothing.
        let began = jiff::Timestamp::now().as_nanosecond();
        let race = async |number| {
            let name = format!("{TRIAL}.{began}.{number}");
            let puts = [(); WRITERS].map(|()| Put::conditional(&name, PutPayload::from("\n")));
            let outcomes = join_all(puts.iter().map(|put| self.put_conditionally(put))).await;
            outcomes
                .into_iter()
                .map(|has_won| has_won.map(usize::from))
                .sum::<std::result::Result<usize, _>>()
        };
        join_all((0..RACES).map(race))
            .await
            .into_iter()
            .try_fold(true, |all, winners| Ok(all && winners? <= 1))
    }

    /// Returns whether `put` has created the object.
    pub(super) async fn put_conditionally(&self, put: &Put) -> std::result::Result<bool, Failure> {
        let mut conflicts = 0;
        loop {
            // Credentials that may only create are denied a name that is taken, before the condition is looked at.
            let failure = match self.put(put).await {
                Err(failure) if failure.is_name_taken() || failure.is_denied() => failure,
                outcome => return outcome.map(|()| true),
            };
            conflicts += 1;
            match self.is_result_of(put).await {
                Ok(Some(is_ours)) => return Ok(is_ours),
                // The other write was still running, and has failed, or its object is deleted already.
                Ok(None) if failure.is_name_taken() && conflicts < MAX_CONFLICTS => {
                    tokio::time::sleep(Duration::from_millis(25) * conflicts).await
                }
                Err(other) if failure.is_name_taken() => return Err(other),
                _ => return Err(failure),
            }
        }
    }

    /// As [`Client::put_conditionally`], for a service that cannot be trusted to refuse. A writer whose whole upload
    /// falls between another's two looks goes unnoticed.
    pub(super) async fn put_after_looking(
        &self,
        put: Put,
        writes: ConditionalWrites,
    ) -> std::result::Result<bool, Failure> {
        if self.head(&put.name).await?.is_some() {
            return Ok(false);
        }
        let put = if writes == ConditionalWrites::Refused { put.unconditional() } else { put };
        Ok(self.put_conditionally(&put).await? && self.is_result_of(&put).await? != Some(false))
    }
}
