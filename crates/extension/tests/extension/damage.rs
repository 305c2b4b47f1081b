//! Damaged pages are found, and nothing else is.

use pgformat::page;

use crate::server::{self, PAGE_BYTES, Table};

on_every_major!(a_state_tells_what_shared_buffers_hold_of_a_bad_page);

fn a_state_tells_what_shared_buffers_hold_of_a_bad_page(major: u32) {
    let mut server = server::start(server::builder(major));
    let table = Table::create(&server, "t", 7);
    server.restart();
    server.sql(
        "SET enable_seqscan = off;
         SELECT FROM t WHERE ctid = '(3,1)';
         DELETE FROM t WHERE ctid = '(4,1)'",
    );
    table.write(1, &[0; PAGE_BYTES]);
    (2..=5).for_each(|index| table.flip_bit(index));
    table.write(7, &[1; 100]);
    // The failed read leaves a buffer behind that holds no copy.
    let tripped = server.try_sql("SET enable_seqscan = off; SELECT FROM t WHERE ctid = '(5,1)'");
    assert!(tripped.unwrap_err().contains("invalid page in block 5"));

    assert_eq!(table.states(&server), [0, 1, 2, 3, 4, 2, 0]);
    let check = |range| format!("SELECT * FROM pg_check_range('{}', {range})", table.file);
    let newest = page::lsn(&table.page(0)).max(page::lsn(&table.page(6)));
    let whole = format!("\\x00010203040200|{newest}");
    assert_eq!(server.sql(&check("0, 81920")), whole);
    assert_eq!(server.sql(&format!("SET pgquiet.always_lock = on; {}", check("0, 81920"))), whole);
    assert_eq!(server.sql(&check("8192, 16384")), "\\x0102|0/0");

    server.sql("CHECKPOINT");
    assert_eq!(table.states(&server), [0, 1, 2, 3, 0, 2, 0]);
}
