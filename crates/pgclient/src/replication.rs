//! The messages of a physical replication stream.

use std::time::Duration;

use crate::connection::CopyData;
use crate::{Connection, Error, Result};

pub struct WalStream(Connection);

pub enum Message {
    Wal {
        start: u64,
        bytes: Vec<u8>,
    },
    Keepalive {
        reply_now: bool,
    },
    /// Nothing came in time.
    Quiet,
    /// The server left the timeline, or is shutting down.
    End,
}

impl WalStream {
    /// `connection` must have been opened with `replication=true`.
    pub fn start(mut connection: Connection, position: u64, timeline: u32) -> Result<Self> {
        let (high, low) = (position >> 32, position as u32);
        connection.query(
            &format!("START_REPLICATION PHYSICAL {high:X}/{low:X} TIMELINE {timeline}"),
            &[],
        )?;
        Ok(WalStream(connection))
    }

    pub fn next(&mut self, timeout: Duration) -> Result<Message> {
        let mut data = self.0.copy_data()?;
        if matches!(data, CopyData::NotYet) {
            self.0.receive(timeout)?;
            data = self.0.copy_data()?;
        }
        match data {
            CopyData::Bytes(bytes) => decode(bytes),
            CopyData::NotYet => Ok(Message::Quiet),
            CopyData::Ended => self.0.finish_command().map(|_| Message::End),
        }
    }

    /// Tells the server how far we have received. It reports no flush position, which keeps this
    /// stream from ever counting as a synchronous standby.
    pub fn report_received(&mut self, position: u64) -> Result<()> {
        // After the write position: flush, apply, our clock and the wish for a reply, all zero.
        let mut message = [0; 34];
        message[0] = b'r';
        message[1..9].copy_from_slice(&position.to_be_bytes());
        self.0.send_copy_data(&message)
    }
}

fn decode(mut bytes: Vec<u8>) -> Result<Message> {
    const WAL_HEADER: usize = 25;
    match bytes.as_slice() {
        [b'w', header @ ..] if bytes.len() >= WAL_HEADER => {
            let start = u64::from_be_bytes(*header.first_chunk().expect("the length was checked"));
            bytes.drain(..WAL_HEADER);
            Ok(Message::Wal { start, bytes })
        }
        [b'k', .., reply] if bytes.len() == 18 => Ok(Message::Keepalive { reply_now: *reply != 0 }),
        _ => Err(Error::Protocol(format!(
            "a replication message of {} bytes and an unknown kind",
            bytes.len()
        ))),
    }
}
