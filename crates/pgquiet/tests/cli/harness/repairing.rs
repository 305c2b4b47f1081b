//! A table with every kind of index, an undamaged twin of it, and the ways in which a file is damaged.

use std::fs::{self, File};
use std::path::Path;

use serde_json::Value;
use testkit::{Cluster, ClusterBuilder};

use super::{Invocation, PAGE_BYTES, Repo, flip_bit, overwrite, pgquiet};

/// `change` does to `twin` exactly what it did to `items`, in the same transaction.
const SCHEMA: &str = "CREATE EXTENSION pgquiet;
    CREATE SEQUENCE ids;
    CREATE TABLE items (id bigint PRIMARY KEY, number int, tags int[], place point, word text, added bigint, body text);
    ALTER TABLE items ALTER body SET STORAGE EXTERNAL;
    CREATE INDEX items_hash ON items USING hash (number);
    CREATE INDEX items_gin ON items USING gin (tags) WITH (gin_pending_list_limit = 64);
    CREATE INDEX items_gist ON items USING gist (place);
    CREATE INDEX items_spgist ON items USING spgist (word);
    CREATE INDEX items_brin ON items USING brin (added) WITH (pages_per_range = 1);
    CREATE TABLE twin (LIKE items, PRIMARY KEY (id));
    CREATE PROCEDURE change(kind text, first bigint, rows int) LANGUAGE plpgsql AS $$ BEGIN
        CASE kind WHEN 'insert' THEN
            WITH new AS (INSERT INTO items
                SELECT id, id % 97, ARRAY[id % 5, id % 300 + 5], point(id % 101, id % 103), md5(id::text), id,
                    repeat(md5(id::text), CASE WHEN id % 50 = 0 THEN 150 ELSE 2 END)
                FROM (SELECT nextval('ids') AS id FROM generate_series(1, rows)) AS numbers RETURNING *)
            INSERT INTO twin SELECT * FROM new;
        WHEN 'update' THEN
            WITH new AS (UPDATE items SET number = (number + 1) % 97, word = md5(word)
                WHERE id BETWEEN first AND first + rows RETURNING *)
            UPDATE twin SET number = new.number, word = new.word FROM new WHERE twin.id = new.id;
        WHEN 'update in place' THEN
            WITH new AS (UPDATE items SET body = reverse(body) WHERE id BETWEEN first AND first + rows RETURNING *)
            UPDATE twin SET body = new.body FROM new WHERE twin.id = new.id;
        WHEN 'delete' THEN
            WITH gone AS (DELETE FROM items WHERE id BETWEEN first AND first + rows RETURNING id)
            DELETE FROM twin USING gone WHERE twin.id = gone.id;
        END CASE;
    END $$;
    CALL change('insert', 0, 2000);
    VACUUM items";

/// For each index of `items`, a condition that only it can answer, and that reads all or most of it.
const CONDITIONS: [&str; 7] = [
    "id > 0",
    "number = ANY (ARRAY(SELECT generate_series(0, 96)))",
    "tags && ARRAY[0, 1, 2, 3, 4]",
    "tags && ARRAY(SELECT generate_series(5, 305))",
    "place <@ box '(0,0),(200,200)'",
    "word > ''",
    "added BETWEEN 500 AND 1000000",
];

impl Repo {
    /// Starts a server with `items` and `twin` that archives into this repository, and backs it up.
    pub fn primary_with_twins(
        &self,
        configure: impl FnOnce(ClusterBuilder) -> ClusterBuilder,
    ) -> Cluster {
        let builder = (self.archiving().checksums(true).setting("autovacuum", "off"))
            .setting("restore_command", &self.server_command("fetch", "%f %p"))
            .setting("wal_retrieve_retry_interval", "100ms");
        let primary = configure(builder).start();
        primary.sql(SCHEMA);
        self.backup(&primary).succeeds();
        primary
    }

    /// Repairs a running or a stopped server.
    pub fn repair(&self, server: &Cluster) -> Invocation {
        let repair = self.with_identity(self.command("repair")).connected_to(server);
        repair.option("-D", server.data_dir()).option("--scratch", self.scratch_folder())
    }
}

/// Asserts that `items` has the rows of `twin`, and that each of its indexes finds them.
#[track_caller]
pub fn assert_equals_twin(server: &Cluster) {
    let of_table = |table: &str| {
        let counts =
            CONDITIONS.map(|it| format!("SELECT count(*), sum(id) FROM {table} WHERE {it};"));
        server.sql(&format!(
            "SELECT md5(string_agg(it::text, '' ORDER BY id)) FROM {table} AS it; SET enable_seqscan = off; SET jit = off; {}",
            counts.concat()
        ))
    };
    assert_eq!(of_table("items"), of_table("twin"));
}

/// Runs a command line that pgquiet has printed, and returns its output.
#[track_caller]
pub fn run_printed(repo: &Repo, server: &Cluster, line: &str) -> String {
    let (command, _redirection) = line.rsplit_once(" >").unwrap_or((line, ""));
    let words = shlex::split(command).unwrap();
    let invocation =
        repo.with_identity(repo.with_host_environment(pgquiet(&words[1]))).connected_to(server);
    let invocation = invocation.env("PGQUIET_PG_BIN", testkit::bin_dir(server.major()));
    let invocation = invocation.env("PGQUIET_SCRATCH", repo.scratch_folder());
    words[2..].iter().fold(invocation, Invocation::arg).succeeds().stdout
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Damage {
    FlippedBit,
    BadHeader,
    Zeroed,
    /// The file ends before the page.
    Shortened,
    CutWithinPage,
    Emptied,
    Removed,
}

impl Damage {
    pub fn inflict(self, path: &Path, block: u64) {
        let cut = |bytes| File::options().write(true).open(path).unwrap().set_len(bytes).unwrap();
        match self {
            Damage::FlippedBit => flip_bit(path, block * PAGE_BYTES + 8000),
            Damage::BadHeader => overwrite(path, block * PAGE_BYTES + 10, &[0xEE; 200]),
            Damage::Zeroed => overwrite(path, block * PAGE_BYTES, &[0; PAGE_BYTES as usize]),
            Damage::Shortened => cut(block * PAGE_BYTES),
            Damage::CutWithinPage => cut(block * PAGE_BYTES + 4096),
            Damage::Emptied => cut(0),
            Damage::Removed => fs::remove_file(path).unwrap(),
        }
    }
}

/// What became of the pages in a repair's JSON: each outcome, or the reason for a refusal, with its runs of blocks.
pub fn outcomes(report: &Value) -> Vec<String> {
    let pages = report["forks"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|fork| fork["pages"].as_array().unwrap());
    let describe = |it: &Value| {
        format!("{} {}", it["refusal"].as_str().or(it["outcome"].as_str()).unwrap(), it["blocks"])
    };
    pages.map(describe).collect()
}
