//! Slurm's short form for a list of hosts, such as `gpu[01-03,7],login`.

/// Far more than any job has.
const MAX_HOSTS: usize = 1 << 16;
/// No host's name is longer.
const MAX_NAME_BYTES: usize = 255;

/// Splits at the commas that are outside brackets.
pub(crate) fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    list.trim().split(move |c| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        c == ',' && depth == 0
    })
}

/// `None` if the list is malformed, or too long.
pub(crate) fn expand(list: &str) -> Option<Vec<String>> {
    let mut hosts = Vec::new();
    for pattern in split(list) {
        let mut names = vec![String::new()];
        let mut rest = pattern;
        while let Some((text, after)) = rest.split_once('[') {
            let (ranges, after) = after.split_once(']')?;
            let numbers = numbers(ranges).filter(|all| all.len() * names.len() <= MAX_HOSTS)?;
            if names[0].len() + text.len() > MAX_NAME_BYTES {
                return None;
            }
            let with_each = |name: &String| {
                numbers.iter().map(|n| format!("{name}{text}{n}")).collect::<Vec<_>>()
            };
            (names, rest) = (names.iter().flat_map(with_each).collect(), after);
        }
        let is_too_long = rest.len() > MAX_NAME_BYTES || hosts.len() + names.len() > MAX_HOSTS;
        if pattern.is_empty() || rest.contains(']') || is_too_long {
            return None;
        }
        hosts.extend(names.into_iter().map(|name| name + rest));
    }
    Some(hosts)
}

/// A range keeps the width of its first number.
fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = Some(first.len()).filter(|&width| width <= MAX_NAME_BYTES)?;
        let first = first.parse::<usize>().ok()?;
        let last = last.parse::<usize>().ok()?;
        if last.checked_sub(first)? >= MAX_HOSTS.saturating_sub(numbers.len()) {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

#[test]
fn ranges_expand_with_their_zeros_and_nonsense_is_refused() {
    let hosts = expand("gpu[08-10,7],login,r[1-2]n[1,3]-ib").unwrap().join(" ");
    assert_eq!(hosts, "gpu08 gpu09 gpu10 gpu7 login r1n1-ib r1n3-ib r2n1-ib r2n3-ib");
    for bad in ["", "a[1", "a]", "a[2-1]", "a[x]", "a,,b", "a[0-99999999999]"] {
        assert_eq!(expand(bad), None, "{bad}");
    }
}
