//! Relations' names, as SQL spells them and as people type them.

use super::{Relation, Relations};

/// Words that cannot be a schema's name without quotes. After the dot, any word will do.
const RESERVED: &str = "all analyse analyze and any array as asc asymmetric authorization binary both case cast check \
    collate collation column concurrently constraint create cross current_catalog current_date current_role \
    current_schema current_time current_timestamp current_user default deferrable desc distinct do else end except \
    false fetch for foreign freeze from full grant group having ilike in initially inner intersect into is isnull join \
    lateral leading left like limit localtime localtimestamp natural not notnull null offset on only or order outer \
    overlaps placing primary references returning right select session_user similar some symmetric system_user table \
    tablesample then to trailing true union unique user using variadic verbose when where window with";

impl Relation {
    /// Safe to paste into SQL.
    pub fn qualified_name(&self) -> String {
        format!("{}.{}", quoted(&self.schema), quoted(&self.name))
    }
}

impl Relations {
    /// Those that `typed` may mean: by SQL's rules, or else letter for letter.
    pub fn named(&self, typed: &str) -> Vec<&Relation> {
        let (typed, parts) = (typed.trim(), parts_of(typed));
        let by_sql = |it: &&Relation| parts == [&*it.name] || parts == [&*it.schema, &it.name];
        let by_letter =
            |it: &&Relation| typed == it.name || typed == format!("{}.{}", it.schema, it.name);
        match self.all.iter().filter(by_sql).collect::<Vec<_>>() {
            none if none.is_empty() => self.all.iter().filter(by_letter).collect(),
            found => found,
        }
    }
}

fn quoted(name: &str) -> String {
    let is_plain = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        && RESERVED.split(' ').all(|word| word != name);
    if is_plain { name.to_owned() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

fn parts_of(typed: &str) -> Vec<String> {
    let (mut parts, mut is_quoted) = (vec![String::new()], false);
    let mut letters = typed.chars().peekable();
    while let Some(letter) = letters.next() {
        let part = parts.last_mut().expect("there is always one");
        match letter {
            '"' if is_quoted && letters.next_if_eq(&'"').is_some() => part.push('"'),
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => part.push(letter),
            '.' => parts.push(String::new()),
            _ if letter.is_whitespace() => {}
            _ => part.push(letter.to_ascii_lowercase()),
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_name_reads_back_as_itself() {
        for name in ["items", "Order Items", "a.b", "say \"no\"", "user", "1st", "größe"] {
            assert_eq!(parts_of(&format!(" Shop . {} ", quoted(name))), ["shop", name]);
        }
        assert_eq!([quoted("user"), quoted("users")], ["\"user\"", "users"]);
    }
}
