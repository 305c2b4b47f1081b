use jobs::Measured;
use jobs::extract::{LargeObjects, Options, Report};
use jobs::text::show_size;
use quietio::Result;
use serde_json::json;

use super::describe::{self, printable};
use crate::Exit;
use crate::args::drill::Extract;
use crate::process::Process;

const MAX_SHOWN_TABLES: usize = 10;

pub fn run(args: &Extract, process: &Process) -> Result<Exit> {
    let (console, private) = (&process.console, &args.private);
    let context = process.recovery_context(&private.yielding)?;
    let repository = process.open_for_recovery(&context, &args.common.repository, &args.reading)?;
    let options = Options {
        server: private.options(),
        database: args.database.clone(),
        tables: args.table.clone(),
        schemas: args.schema.clone(),
        output: args.output.clone(),
    };
    let Measured { report: Report { recovery, extracted }, seconds, pacing } =
        jobs::extract::run(&context, &repository, &options)?;
    let fields = json!({
        "output": pgformat::RawPath::from(&args.output),
        "format": if extracted.is_sql { "plain" } else { "custom" },
        "backup": describe::backup_json(&recovery.record),
        "recovery": describe::recovery_json(&recovery),
        "seconds": seconds,
        "pacing": pacing,
    });
    let (record, written) = (&recovery.record, show_size(extracted.dump_bytes));
    let (read, all) = (show_size(extracted.read_bytes), show_size(record.sizes.cluster_bytes));
    let mut lines = vec![
        format!("Wrote {:?}, {written} ({seconds:.1} s).", args.output),
        format!("  tables      {}", describe::first_of(&extracted.tables, MAX_SHOWN_TABLES)),
        format!("  database    {}", printable(&args.database)),
        format!("  read        {read} of the {all} of cluster data in backup {}", record.id),
    ];
    lines.extend(describe::recovery(&recovery));
    if !extracted.corrupt_files.is_empty() {
        let heading =
            "Rows may be MISSING, since these pages were corrupt when they were backed up:";
        lines.push(heading.into());
        lines.extend(describe::corruption(&extracted.corrupt_files));
    }
    if !extracted.tables_without_rows.is_empty() {
        let names = describe::first_of(&extracted.tables_without_rows, MAX_SHOWN_TABLES);
        lines.push(format!(
            "These tables are unlogged or foreign, so no backup has their rows: {names}"
        ));
    }
    lines.extend(describe_large_objects(&extracted.large_objects));
    lines.extend(loading_advice(extracted.is_sql));
    console.report(args.common.json, &describe::merged(fields, json!(extracted)), &lines)?;
    let is_clean = extracted.corrupt_files.is_empty() && recovery.harmless_damage.is_empty();
    Ok(Exit::unless_damaged(!is_clean))
}

fn describe_large_objects(LargeObjects { output, dumped, left_out }: &LargeObjects) -> Vec<String> {
    let written = output.iter().map(|output| {
        format!(
            "Wrote the large objects that the tables refer to ({dumped}) to {output:?}. Load that file too, \
             unless the database still has them."
        )
    });
    let others = (*left_out > 0).then(|| {
        format!(
            "Large objects that no oid or lo column of the tables names are left out ({left_out})."
        )
    });
    written.chain(others).collect()
}

/// Returns the lines that tell the user how to load the dump from `pgquiet extract`. The suggested command
/// stops at the first error. If the table still exists, a load that went on would add old rows to the table
/// and set its sequences back, and no rollback undoes a change to a sequence.
fn loading_advice(is_sql: bool) -> [String; 3] {
    let loader = match is_sql {
        true => "psql -X --single-transaction -v ON_ERROR_STOP=1 -d DATABASE -f FILE",
        false => "pg_restore --single-transaction -d DATABASE FILE",
    };
    [
        "This command loads a dump, and changes nothing if the database already has any of the dump's objects:".into(),
        format!("  {loader}"),
        "If the tables still exist, load the dump into another database, and copy the rows that you need from there."
            .into(),
    ]
}
