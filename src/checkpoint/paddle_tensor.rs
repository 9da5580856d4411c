//! The header of one of Paddle's tensor files.
//!
//! It is little-endian: `u32` 0; a `u64` count of level-of-detail tables, each a `u64` length and
//! its bytes; `u32` 0; and an `i32` length with a protobuf message. The elements follow.

use prost::Message;
use std::io::{Read, Seek};

const MAX_TABLES: u64 = 64;
const MAX_MESSAGE: u64 = 4096;

#[derive(Message)]
struct Description {
    #[prost(int32, optional, tag = "1")]
    code: Option<i32>,
    #[prost(int64, repeated, packed = "false", tag = "2")]
    dimensions: Vec<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Type {
    code: i32,
    pub name: &'static str,
    pub bytes: usize,
}

const TYPES: [(i32, &str, usize); 10] = [
    (0, "bool", 1),
    (1, "i16", 2),
    (2, "i32", 4),
    (3, "i64", 8),
    (4, "f16", 2),
    (5, "f32", 4),
    (6, "f64", 8),
    (20, "u8", 1),
    (21, "i8", 1),
    (22, "bf16", 2),
];

#[derive(Debug, PartialEq)]
pub(super) struct Header {
    pub element: Type,
    pub shape: Vec<usize>,
}

/// Never reads, or makes room for, more than the file has left.
struct Cursor<R> {
    file: R,
    left: u64,
}

impl<R: Read + Seek> Cursor<R> {
    fn claim(&mut self, bytes: u64) -> Result<(), String> {
        let left = self.left;
        let short =
            || format!("it is truncated: its header claims {bytes} bytes where {left} are left");
        self.left = left.checked_sub(bytes).ok_or_else(short)?;
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<(), String> {
        self.claim(bytes.len() as u64)?;
        self.file.read_exact(bytes).map_err(|cause| format!("it cannot be read: {cause}"))
    }

    fn number(&mut self, what: &str, bytes: usize, most: u64) -> Result<u64, String> {
        let mut all = [0; 8];
        self.fill(&mut all[..bytes])?;
        match u64::from_le_bytes(all) {
            number if number <= most => Ok(number),
            number => Err(format!(
                "it is no tensor of Paddle's: its header claims {what} of {number}, over the limit of {most}"
            )),
        }
    }
}

impl Header {
    /// Checks that the rest of the file's `len` bytes are its elements. Also gives where they start.
    pub fn read(file: impl Read + Seek, len: u64) -> Result<(Self, u64), String> {
        let mut cursor = Cursor { file, left: len };
        cursor.number("a version", 4, 0)?;
        for _ in 0..cursor.number("a count of tables", 8, MAX_TABLES)? {
            let bytes = cursor.number("a table", 8, u64::MAX)?;
            cursor.claim(bytes)?;
            cursor.file.seek_relative(bytes as i64).map_err(|cause| cause.to_string())?;
        }
        cursor.number("a version", 4, 0)?;
        let mut message = vec![0; cursor.number("a description", 4, MAX_MESSAGE)? as usize];
        cursor.fill(&mut message)?;
        let Description { code, dimensions } = Description::decode(&message[..])
            .map_err(|cause| format!("it is no tensor of Paddle's: {cause}"))?;

        let code = code.ok_or("its header gives no type")?;
        let known = TYPES.into_iter().find(|known| known.0 == code);
        let (code, name, bytes) = known.ok_or_else(|| format!("its type, {code}, is unknown"))?;
        let shape: Vec<usize> = (dimensions.iter().map(|&size| size.try_into()))
            .collect::<Result<_, _>>()
            .map_err(|_| format!("its shape, {dimensions:?}, has a negative size"))?;
        let claimed = shape.iter().fold(bytes as u128, |n, &size| n.saturating_mul(size as u128));
        let left = cursor.left;
        if claimed != left.into() {
            let fault = if claimed > left.into() { "truncated" } else { "too long" };
            return Err(format!(
                "it is {fault}: {shape:?} of {name} takes {claimed} bytes, and {left} follow its header"
            ));
        }
        Ok((Self { element: Type { code, name, bytes }, shape }, len - left))
    }

    /// As Paddle writes it for a parameter, which has no tables.
    pub fn encode(&self) -> Vec<u8> {
        let dimensions = self.shape.iter().map(|&size| size as i64).collect();
        let message = Description { code: Some(self.element.code), dimensions }.encode_to_vec();
        [&[0; 16][..], &(message.len() as i32).to_le_bytes(), &message].concat()
    }
}

/// Any bytes are refused, or give a header that survives being written and read again.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let read = |bytes: &[u8]| Header::read(std::io::Cursor::new(bytes), bytes.len() as u64);
    // Few inputs would get past the zeros by chance.
    for bytes in [bytes.into(), [&[0; 16], bytes].concat()] {
        if let Ok((header, start)) = read(&bytes)
            && header.encode().len() <= MAX_MESSAGE as usize
        {
            assert_eq!(
                read(&[&header.encode(), &bytes[start as usize..]].concat()).unwrap().0,
                header
            );
        }
    }
}
