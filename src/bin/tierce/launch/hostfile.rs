//! Reads lists of hosts: Open MPI's `a slots=4`, MPICH's `a:4`, and plain names.

use std::{io::Read, net::Ipv6Addr, path::Path};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The most ranks on one host.
pub(super) const MAX_SLOTS: usize = 1024;

/// A host, and its ranks if they are given.
pub(super) type Entry = (String, Option<usize>);

/// Takes only what can be nothing but a name to ssh and to a shell.
pub(super) fn host(text: &str) -> Result<String, String> {
    let (user, name) = text.split_at(text.rfind('@').map_or(0, |at| at + 1));
    let bare = name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(name);
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-._@".contains(c))
    };
    if (user.is_empty() || is_word(user)) && (is_word(name) || bare.parse::<Ipv6Addr>().is_ok()) {
        return Ok(format!("{user}{}", bare.to_ascii_lowercase()));
    }
    Err(format!("{text:?} is no host: expected a name or an address, perhaps after user@"))
}

fn slots(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_SLOTS).contains(count));
    count.ok_or_else(|| format!("{text:?} is no number of ranks: expected 1 to {MAX_SLOTS}"))
}

pub(super) fn entry(text: &str) -> Result<Entry, String> {
    let is_address = text.rsplit('@').next().is_some_and(|name| name.parse::<Ipv6Addr>().is_ok());
    if is_address || text.ends_with(']') {
        return Ok((host(text)?, None));
    }
    let tight =
        |text: &str, sign: &str| text.split(sign).map(str::trim).collect::<Vec<_>>().join(sign);
    let text = tight(&tight(text, "="), ":");
    let mut words = text.split_whitespace();
    let first = words.next().unwrap_or_default();
    let (name, mut count) = match first.rsplit_once(':').filter(|_| host(first).is_err()) {
        Some((name, count)) => (host(name)?, Some(slots(count)?)),
        None => (host(first)?, None),
    };
    for word in words {
        match word.to_ascii_lowercase().split_once('=') {
            Some(("slots" | "cpu" | "count", value)) => count = Some(slots(value)?),
            Some(("max_slots" | "max-slots", _)) => {}
            _ => {
                return Err(format!(
                    "{word:?} is not understood: expected HOST, HOST:N or HOST slots=N"
                ));
            }
        }
    }
    Ok((name, count))
}

/// UTF-8, or UTF-16 as Windows saves it. Only a comment can hold anything beyond ASCII.
fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).replace('\u{feff}', ""),
    }
}

fn parse(bytes: &[u8]) -> Result<Vec<Entry>, String> {
    let text = decode(bytes).replace("\r\n", "\n");
    let lines =
        text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default().trim());
    let entry = |(line, number): (&str, usize)| {
        let (name, count) = entry(line).map_err(|problem| format!("line {number}: {problem}"))?;
        Ok((name, count.or(Some(1))))
    };
    lines.zip(1..).filter(|(line, _)| !line.is_empty()).map(entry).collect()
}

pub(super) fn read(path: &Path) -> Result<Vec<Entry>, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    match read.map_err(|cause| cause.to_string())? as u64 {
        ..=MAX_FILE_BYTES => parse(&bytes),
        _ => Err(format!("it is over the limit of {MAX_FILE_BYTES} bytes")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_reads_alike_however_it_was_saved() {
        let clean = "# GPUs\na slots=4 max_slots=8\nme@b:2 # old\n\nc\n[fd00::1]:3\nfd00::2\nfd00::3 slots=2\nc";
        let expected = [
            ("a", 4),
            ("me@b", 2),
            ("c", 1),
            ("fd00::1", 3),
            ("fd00::2", 1),
            ("fd00::3", 2),
            ("c", 1),
        ];
        let untidy = clean.replace("a slots=4", "\tA\u{a0}SLOTS = 4 ").replace("b:2", "b : 2");
        let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let windows = format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"));
        for bytes in
            [clean.into(), untidy.into(), windows.into(), clean.replace('\n', "\r").into(), utf16]
        {
            let bytes: Vec<u8> = bytes;
            assert_eq!(
                parse(&bytes).unwrap(),
                expected.map(|(name, count)| (name.to_owned(), Some(count)))
            );
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        for (line, expected) in [
            ("-oProxyCommand=x", "is no host"),
            ("me@-x", "is no host"),
            ("a;b", "is no host"),
            ("$(id)", "is no host"),
            ("a:0", "\"0\" is no number of ranks"),
            ("a slots=many", "\"many\" is no number of ranks"),
            ("a 4", "\"4\" is not understood"),
        ] {
            let problem = parse(format!("ok\r\n\r\n{line}").as_bytes()).unwrap_err();
            assert!(problem.starts_with("line 3: ") && problem.contains(expected), "{problem}");
        }
    }
}
