//! Sizes as people type them.

const MAX_BYTES: usize = 1 << 40;

/// `4096`, `64K`, `25MiB` or `1g`. Every unit is a power of 1,024.
pub fn parse(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let bytes = shift.and_then(|shift| number.parse::<usize>().ok()?.checked_mul(1 << shift));
    let bytes = bytes.filter(|bytes| (size_of::<f32>()..=MAX_BYTES).contains(bytes));
    bytes.ok_or_else(|| "expected a size from 4 bytes to 1024G, such as 4096, 64K or 25M".into())
}
