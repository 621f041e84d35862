//! GGUF's keys and values, read as JSON.

use serde_json::{Map, Number, Value};

use crate::Error;
use crate::file::Cursor;

/// A JSON value is much larger than a stored one, so the header's size alone does not bound memory.
/// The largest real vocabularies have about 1.3 million tokens, scores, types and merges.
const MAX_VALUES: u64 = 1 << 22;
const MAX_KEYS: u64 = 1 << 16;
const MAX_DEPTH: u64 = 8;
/// The format's own limit for keys.
const MAX_NAME_BYTES: u64 = 65_535;

#[derive(Clone, Copy)]
enum Kind {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    Array,
    U64,
    I64,
    F64,
}

impl Kind {
    const BY_ID: [Self; 13] = {
        use Kind::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64]
    };

    fn min_bytes(self) -> u64 {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::String => 8,
            Self::Array => 12,
        }
    }
}

pub(super) fn read_keys(cursor: &mut Cursor, count: u64) -> Result<Map<String, Value>, Error> {
    cursor.limit(count, MAX_KEYS, "metadata keys")?;
    let mut keys = Map::new();
    let mut values = 0;
    for _ in 0..count {
        let key = read_name(cursor)?;
        if keys.contains_key(&key) {
            return Err(cursor.damaged(format!("key {key:?} appears twice")));
        }
        let mut reader = ValueReader { cursor, key: &key, values: &mut values };
        let kind = reader.kind()?;
        let value = reader.value(kind, 0)?;
        keys.insert(key, value);
    }
    Ok(keys)
}

pub(super) fn read_name(cursor: &mut Cursor) -> Result<String, Error> {
    let at = cursor.position;
    let len = cursor.u64()?;
    cursor.limit(len, MAX_NAME_BYTES, "bytes in a name")?;
    let name = String::from_utf8(cursor.bytes(len)?).ok().filter(|name| !name.is_empty());
    name.ok_or_else(|| cursor.damaged(format!("the name at byte {at} is empty or not UTF-8")))
}

struct ValueReader<'a, 'file> {
    cursor: &'a mut Cursor<'file>,
    key: &'a str,
    /// Array items in the file so far.
    values: &'a mut u64,
}

impl ValueReader<'_, '_> {
    fn damaged(&self, fault: &str) -> Error {
        self.cursor.damaged(format!("key {:?} {fault}", self.key))
    }

    fn kind(&mut self) -> Result<Kind, Error> {
        let id = self.cursor.u32()?;
        let kind = Kind::BY_ID.get(id as usize).copied();
        kind.ok_or_else(|| self.damaged(&format!("has the unknown value type {id}")))
    }

    fn value(&mut self, kind: Kind, depth: u64) -> Result<Value, Error> {
        let cursor = &mut *self.cursor;
        Ok(match kind {
            Kind::U8 => u8::from_le_bytes(cursor.array()?).into(),
            Kind::I8 => i8::from_le_bytes(cursor.array()?).into(),
            Kind::U16 => u16::from_le_bytes(cursor.array()?).into(),
            Kind::I16 => i16::from_le_bytes(cursor.array()?).into(),
            Kind::U32 => cursor.u32()?.into(),
            Kind::I32 => i32::from_le_bytes(cursor.array()?).into(),
            Kind::U64 => cursor.u64()?.into(),
            Kind::I64 => i64::from_le_bytes(cursor.array()?).into(),
            Kind::F32 => float(f32::from_le_bytes(cursor.array()?).into()),
            Kind::F64 => float(f64::from_le_bytes(cursor.array()?)),
            Kind::Bool => match cursor.array()? {
                [byte @ (0 | 1)] => (byte == 1).into(),
                _ => return Err(self.damaged("has a boolean that is neither 0 nor 1")),
            },
            Kind::String => {
                let len = cursor.u64()?;
                let text = String::from_utf8(cursor.bytes(len)?);
                text.map_err(|_| self.damaged("has text that is not UTF-8"))?.into()
            }
            Kind::Array => self.array(depth + 1)?,
        })
    }

    fn array(&mut self, depth: u64) -> Result<Value, Error> {
        self.cursor.limit(depth, MAX_DEPTH, "levels of nested arrays")?;
        let (kind, count) = (self.kind()?, self.cursor.u64()?);
        *self.values = self.values.saturating_add(count);
        self.cursor.limit(*self.values, MAX_VALUES, "items in metadata arrays")?;
        self.cursor.expect(count * kind.min_bytes())?;
        let mut items = Vec::with_capacity(count as usize);
        for _ in 0..count {
            items.push(self.value(kind, depth)?);
        }
        Ok(Value::Array(items))
    }
}

/// `Value::from` would give null for a float that is not finite, and readers take null for "not set".
fn float(value: f64) -> Value {
    Number::from_f64(value).map_or_else(|| value.to_string().into(), Value::Number)
}
