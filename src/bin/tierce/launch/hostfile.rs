//! Reads lists of hosts, as Open MPI, MPICH, Slurm and PBS write them.

use super::{
    host::{Host, is_word},
    hostlist,
};
use std::{io::Read, path::Path};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The most ranks on one host, and in a job.
pub(super) const MAX_SLOTS: usize = 1024;
pub(super) const MAX_RANKS: usize = 16_384;

/// A host, and its ranks if they are given.
pub(super) type Entry = (Host, Option<usize>);

/// What an entry says besides its hosts' names.
#[derive(Default)]
struct Settings {
    slots: Option<usize>,
    max_slots: Option<usize>,
    user: Option<String>,
    port: Option<u16>,
}

fn slots(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_SLOTS).contains(count));
    count.ok_or_else(|| format!("{text:?} is no number of ranks: expected 1 to {MAX_SLOTS}"))
}

/// Saying the same twice does no harm.
fn set<T: PartialEq>(
    setting: &mut Option<T>,
    value: T,
    word: &str,
    what: &str,
) -> Result<(), String> {
    if setting.as_ref().is_some_and(|earlier| *earlier != value) {
        return Err(format!("{word:?} gives {what} a second time"));
    }
    *setting = Some(value);
    Ok(())
}

impl Settings {
    fn read(&mut self, word: &str) -> Result<(), String> {
        let (key, value) = word.split_once('=').unwrap_or_default();
        match &*key.to_ascii_lowercase().replace('-', "_") {
            "slots" | "cpu" | "count" | "np" => {
                set(&mut self.slots, slots(value)?, word, "the ranks")
            }
            "max_slots" | "slots_max" => set(&mut self.max_slots, slots(value)?, word, "the limit"),
            "user" | "username" | "user_name" if is_word(value) => {
                set(&mut self.user, value.into(), word, "the user")
            }
            "port" => {
                let port = value.parse().ok().filter(|&port| port != 0);
                let port =
                    port.ok_or_else(|| format!("{value:?} is no port: expected 1 to 65535"))?;
                set(&mut self.port, port, word, "the port")
            }
            _ => Err(format!(
                "{word:?} is not understood: expected HOST or HOST:N, and then any of slots=N, \
                 max_slots=N, user=NAME and port=N"
            )),
        }
    }

    /// As for Open MPI, a limit alone is also the number.
    fn ranks(&self) -> Result<Option<usize>, String> {
        match (self.slots, self.max_slots) {
            (Some(slots), Some(most)) if slots > most => {
                Err(format!("it has {slots} slots, but max_slots is {most}"))
            }
            (slots, most) => Ok(slots.or(most)),
        }
    }
}

/// One host, or a range such as `gpu[01-03]`.
fn hosts(pattern: &str) -> Result<Vec<Host>, String> {
    let single = Host::parse(pattern);
    if single.is_ok() || !pattern.contains('[') || hostlist::split(pattern).count() > 1 {
        return single.map(|host| vec![host]);
    }
    let names = hostlist::expand(pattern).ok_or_else(|| {
        format!("{pattern:?} is no range of hosts: expected one such as gpu[01-03,7], of at most {MAX_RANKS}")
    })?;
    names.iter().map(|name| Host::parse(name)).collect()
}

/// Reads a line such as `gpu[1-2]:4`, `a*2` or `a slots=4 port=2222`.
fn entries(text: &str) -> Result<Vec<Entry>, String> {
    let tighten =
        |text: String, sign| text.split(sign).map(str::trim).collect::<Vec<_>>().join(sign);
    let mut text = ["=", "*"].into_iter().fold(text.to_owned(), tighten);
    // An IPv6 address may end with a colon.
    if !text.contains("::") {
        text = tighten(text, ":");
    }
    let mut words = text.split_whitespace();
    let first = words.next().unwrap_or_default();
    let counted = first.rsplit_once([':', '*']).filter(|_| Host::parse(first).is_err());
    let mut settings = Settings::default();
    let hosts = hosts(counted.map_or(first, |(pattern, _)| pattern))?;
    let hint = |problem: String| match counted {
        Some(_) if !first.contains('*') && (problem.contains("ranks")) => {
            format!(
                "{problem}; after a colon comes the number of ranks, and ssh's port is written port=N"
            )
        }
        _ => problem,
    };
    if let Some((_, count)) = counted {
        settings.slots = Some(slots(count).map_err(hint)?);
    }
    settings.user = hosts[0].user.clone();
    words.try_for_each(|word| settings.read(word)).map_err(hint)?;
    let ranks = settings.ranks()?;
    let entry = |host| (Host { user: settings.user.clone(), port: settings.port, ..host }, ranks);
    Ok(hosts.into_iter().map(entry).collect())
}

/// Stops early, since a short text of ranges can stand for millions of hosts.
fn collect(parts: impl Iterator<Item = Result<Vec<Entry>, String>>) -> Result<Vec<Entry>, String> {
    let mut all = Vec::new();
    for part in parts {
        all.extend(part?);
        if all.len() > MAX_RANKS {
            return Err(format!("it lists over {MAX_RANKS} ranks: expected 1 to {MAX_RANKS}"));
        }
    }
    Ok(all)
}

/// Reads entries with commas between.
pub(super) fn parse_list(text: &str) -> Result<Vec<Entry>, String> {
    collect(hostlist::split(text).map(entries))
}

/// In a file, a host without a number has one rank.
fn parse_file(bytes: &[u8]) -> Result<Vec<Entry>, String> {
    // This also reads the UTF-16 that Windows saves. Files that were joined have several marks.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace('\u{feff}', "").replace("\r\n", "\n");
    let lines =
        text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default().trim());
    let read =
        |(line, number)| entries(line).map_err(|problem| format!("line {number}: {problem}"));
    let all = collect(lines.zip(1..).filter(|(line, _)| !line.is_empty()).map(read))?;
    Ok(all.into_iter().map(|(host, ranks)| (host, ranks.or(Some(1)))).collect())
}

pub(super) fn read(path: &Path) -> Result<Vec<Entry>, String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    match read.map_err(|cause| cause.to_string())? as u64 {
        ..=MAX_FILE_BYTES => parse_file(&bytes),
        _ => Err(format!("it is over the limit of {MAX_FILE_BYTES} bytes")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(bytes: impl AsRef<[u8]>) -> String {
        let entries = parse_file(bytes.as_ref()).unwrap();
        let each = entries.iter().map(|(host, ranks)| format!("{host} has {}", ranks.unwrap()));
        each.collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn every_form_reads_alike_however_it_was_saved() {
        let clean = "# GPUs\na slots=4 max_slots=8\nme@b:2 # old\n\nc\n[fd00::1]:3\nfd00::2\nfd00:: slots=2\nc";
        let expected =
            "a has 4, me@b has 2, c has 1, fd00::1 has 3, fd00::2 has 1, fd00:: has 2, c has 1";
        let untidy = clean.replace("a slots=4", "\ta\u{a0}SLOTS = 4 ").replace("b:2", "b : 2");
        let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let windows = format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"));
        let old_mac = clean.replace('\n', "\r");
        for bytes in [Vec::from(clean), untidy.into(), windows.into(), old_mac.into(), utf16] {
            assert_eq!(shown(bytes), expected);
        }
    }

    #[test]
    fn all_that_a_line_says_is_used() {
        for (line, expected) in [
            ("a max_slots=3", "a has 3"),
            ("a max-slots=3 slots=2", "a has 2"),
            ("a np=4", "a has 4"),
            ("a*2", "a has 2"),
            ("GPU1 User=Me port=2222", "Me@GPU1 (port 2222) has 1"),
            ("me@a:4 username=me slots=4", "me@a has 4"),
            ("me@gpu[09-10,7]:2", "me@gpu09 has 2, me@gpu10 has 2, me@gpu7 has 2"),
            ("10.0.0.[1-2] slots=3", "10.0.0.1 has 3, 10.0.0.2 has 3"),
            ("[fe80::1%eth0]:2", "fe80::1%eth0 has 2"),
        ] {
            assert_eq!(shown(line), expected);
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        for (line, expected) in [
            ("-oProxyCommand=x", "is no host"),
            ("me@-x", "is no host"),
            ("a user=-x", "is not understood"),
            ("a;b", "is no host"),
            ("a,4", "is no host"),
            ("$(id)", "is no host"),
            ("$(id)[1-2]", "is no host"),
            ("a[3-1]", "is no range of hosts"),
            ("a:0", "\"0\" is no number of ranks"),
            ("a:2222", "ssh's port is written port=N"),
            ("a:22 slots=4", "\"slots=4\" gives the ranks a second time; after a colon"),
            ("a slots=2 np=3", "gives the ranks a second time"),
            ("me@a user=you", "gives the user a second time"),
            ("a slots=4 max_slots=2", "it has 4 slots, but max_slots is 2"),
            ("a max_slots=many", "\"many\" is no number of ranks"),
            ("a port=0", "\"0\" is no port"),
            ("a gpus=2", "\"gpus=2\" is not understood"),
            ("a 4", "\"4\" is not understood"),
        ] {
            let problem = parse_file(format!("ok\r\n\r\n{line}").as_bytes()).unwrap_err();
            assert!(problem.starts_with("line 3: ") && problem.contains(expected), "{problem}");
        }
        let vast = "a[1-9999]\n".repeat(100_000);
        assert!(parse_file(vast.as_bytes()).unwrap_err().contains("over 16384 ranks"));
    }
}
