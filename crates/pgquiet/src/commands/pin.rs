use quietio::Interrupt;
use serde_json::json;

use super::opening::Opener;
use crate::Exit;
use crate::args::Pin;
use crate::console::Console;

pub fn run(
    Pin { common, id }: &Pin,
    pinned: bool,
    interrupt: &Interrupt,
    console: &Console,
) -> anyhow::Result<Exit> {
    let repository = Opener::new(interrupt, console).open(&common.place)?;
    if pinned { repository.pin(*id) } else { repository.unpin(*id) }?;
    if common.json {
        console.json(&json!({ "id": id, "pinned": pinned }))?;
    } else if pinned {
        console.result(format!("Backup {id} is pinned, and will not expire."))?;
    } else {
        console.result(format!("Backup {id} is not pinned, and may expire."))?;
    }
    Ok(Exit::Done)
}
