//! A backup that the server writes to a target of its own. Nothing passes through us, so there is
//! nothing to check or to pace.

use cluster::quote_literal;
use quietio::{Interrupt, Observer};
use source::{Request, Source};

use crate::{Algorithm, ManifestOptions, Options, Outcome, Result};

const RATES_IN_KILOBYTES: (u64, u64) = (32, 1 << 20);

pub fn run(
    options: &Options,
    target: &str,
    source: Source,
    mut request: Request<'_>,
    interrupt: &Interrupt,
    observer: &dyn Observer,
) -> Result<Outcome> {
    let (name, detail) =
        target.split_once(':').map_or((target, None), |(name, detail)| (name, Some(detail)));
    let more = &mut request.server_work.target_options;
    more.extend([format!("TARGET {}", quote_literal(name)), "TABLESPACE_MAP".into()]);
    more.extend(detail.map(|detail| format!("TARGET_DETAIL {}", quote_literal(detail))));
    if let Some(ManifestOptions { checksums, encode_all_paths }) = options.manifest {
        more.push(format!("MANIFEST '{}'", if encode_all_paths { "force-encode" } else { "yes" }));
        more.push(format!("MANIFEST_CHECKSUMS '{}'", checksums.map_or("NONE", Algorithm::name)));
    }
    let (least, most) = RATES_IN_KILOBYTES;
    more.extend(
        options.max_rate.map(|rate| format!("MAX_RATE {}", (rate >> 10).clamp(least, most))),
    );

    let running = source.start(&request, observer)?;
    observer.phase("waiting for the server", None);
    running
        .files
        .open_each(Vec::new(), &running.facts, interrupt)
        .try_for_each(|file| file.map(drop))?;
    Ok(Outcome {
        source: running.facts.kind,
        wal_ranges: Vec::new(),
        files: 0,
        bytes: 0,
        verdict: Default::default(),
    })
}
