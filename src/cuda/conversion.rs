//! What a kernel can do to elements while it moves them.

use crate::element::{DType, Encoding, ReduceOp};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Conversion {
    /// With the two types, it names the kernel.
    pub(super) family: &'static str,
    pub(super) from: DType,
    pub(super) to: DType,
    pub(super) operand: f32,
}

impl Conversion {
    pub const COPY: Self = Self { family: "copy", from: DType::U8, to: DType::U8, operand: 1.0 };

    /// Between a float and itself, or its wider type.
    pub fn divide(from: DType, to: DType, divisor: f32) -> Self {
        if from == to && divisor == 1.0 {
            return Self::COPY;
        }
        Self { family: "divide", from, to, operand: divisor }
    }

    /// From floats to integers whose maximum gives the floats' `Min` or `Max`, NaN included, and back.
    pub fn keys(float: DType, op: ReduceOp) -> [Self; 2] {
        let key = if float == DType::F64 { DType::U64 } else { DType::U32 };
        let operand = if op == ReduceOp::Min { -1.0 } else { 1.0 };
        [(float, key), (key, float)].map(|(from, to)| Self { family: "key", from, to, operand })
    }

    /// From `f32` to a wire format, and back. Returns `None` for any other format.
    pub fn wire(encoding: Encoding) -> Option<[Self; 2]> {
        let (family, encoded) = match encoding {
            Encoding::Bf16 => ("divide", DType::Bf16),
            Encoding::Int8(DType::F32) => ("int8", DType::U8),
            _ => return None,
        };
        let types = [(DType::F32, encoded), (encoded, DType::F32)];
        Some(types.map(|(from, to)| Self { family, from, to, operand: 1.0 }))
    }

    /// How many elements a move has, whose two sides must suit each other.
    pub(super) fn elements(self, target_bytes: usize, source_bytes: usize) -> usize {
        if self.family != "int8" {
            assert_eq!(target_bytes, self.target_bytes(source_bytes));
            return source_bytes / self.from.size();
        }
        let sides = [source_bytes, target_bytes];
        let [plain, encoded] = if self.from == DType::F32 { sides } else { [sides[1], sides[0]] };
        assert_eq!(encoded, Encoding::Int8(DType::F32).encoded_len(plain));
        plain / DType::F32.size()
    }

    /// One for each kernel.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let of_float = |float: DType| {
            let [encode, decode] = Self::keys(float, ReduceOp::Max);
            let widen = Self::divide(float, float.widened(), 2.0);
            [encode, decode, widen, Self::divide(float.widened(), float, 2.0)]
        };
        let floats = DType::ALL.into_iter().filter(|dtype| dtype.is_float());
        let int8 = Self::wire(Encoding::Int8(DType::F32)).into_iter().flatten();
        floats.flat_map(of_float).chain(int8).chain([Self::COPY])
    }

    pub fn target_type(self) -> DType {
        self.to
    }

    /// What so many bytes become.
    pub fn target_bytes(self, source_bytes: usize) -> usize {
        source_bytes / self.from.size() * self.to.size()
    }

    /// What becomes so many bytes.
    pub fn source_bytes(self, target_bytes: usize) -> usize {
        target_bytes / self.to.size() * self.from.size()
    }

    pub(super) fn kernel_name(self) -> String {
        format!("{}_{}_{}", self.family, self.from, self.to)
    }

    pub(super) fn has_kernel_of(self, other: Self) -> bool {
        Self { operand: other.operand, ..self } == other
    }
}
