//! Formats counts, sizes and ages for messages to the user.

/// Returns a number with its noun in the singular or plural, such as `1 page` or `2 pages`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Quotes text so that a shell takes it as one word.
pub fn shell_word(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| format!("{text:?}"), Into::into)
}

pub fn show_size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// Returns an age in at most two units, such as `1d 3h`.
pub fn show_age(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}min", seconds / 60),
        seconds @ ..86_400 => format!("{}h {}min", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d {}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}
