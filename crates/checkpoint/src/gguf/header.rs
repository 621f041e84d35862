//! The header of one GGUF file.

use forebay_format::Extent;
use serde_json::{Map, Value};

use super::{types, values};
use crate::Error;
use crate::file::Cursor;
use crate::tensors::{MAX_TENSORS, Tensor, Tensors, elements};

const DEFAULT_ALIGNMENT: u64 = 32;
const MAX_DIMENSIONS: u32 = 4;
/// A name's length, a rank, a type and an offset.
const MIN_ENTRY_BYTES: u64 = 8 + 4 + 4 + 8;

/// Adds the file's tensors to `tensors` and returns its keys.
pub(super) fn read(cursor: &mut Cursor, tensors: &mut Tensors) -> Result<Map<String, Value>, Error> {
    check_version(cursor)?;
    let (tensor_count, key_count) = (cursor.u64()?, cursor.u64()?);
    cursor.limit(tensor_count, MAX_TENSORS, "tensors")?;
    let keys = values::read_keys(cursor, key_count)?;
    let alignment = match keys.get("general.alignment") {
        None => DEFAULT_ALIGNMENT,
        Some(value) => value
            .as_u64()
            .filter(|alignment| alignment.is_power_of_two() && *alignment <= u32::MAX.into())
            .ok_or_else(|| cursor.damaged("its general.alignment is not a 32-bit power of two"))?,
    };
    cursor.expect(tensor_count * MIN_ENTRY_BYTES)?;
    let entries = (0..tensor_count).map(|_| read_entry(cursor, alignment)).collect::<Result<_, _>>()?;
    tensors.add_file(cursor, cursor.position.next_multiple_of(alignment), entries)?;
    Ok(keys)
}

fn check_version(cursor: &mut Cursor) -> Result<(), Error> {
    let magic: [u8; 4] = cursor.array()?;
    let reason = if &magic != b"GGUF" {
        format!(
            "it begins with \"{}\", so it is not a GGUF file; give a GGUF file or a folder of safetensors",
            magic.escape_ascii()
        )
    } else {
        match cursor.u32()? {
            2 | 3 => return Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => {
                "it is big-endian; use the little-endian release".into()
            }
            version => format!("it has GGUF version {version}, and Forebay reads versions 2 and 3"),
        }
    };
    Err(Error::UnsupportedFile { path: cursor.path.into(), reason })
}

fn read_entry(cursor: &mut Cursor, alignment: u64) -> Result<(String, Tensor), Error> {
    let name = values::read_name(cursor)?;
    let rank = cursor.u32()?;
    if rank > MAX_DIMENSIONS {
        return Err(cursor.damaged(format!("tensor {name:?} has {rank} dimensions")));
    }
    let mut shape = vec![0; rank as usize].into_boxed_slice();
    for size in shape.iter_mut().rev() {
        *size = usize::try_from(cursor.u64()?).unwrap_or(usize::MAX);
    }
    let (id, offset) = (cursor.u32()?, cursor.u64()?);
    let count = elements(cursor, &name, &shape)?;
    if !offset.is_multiple_of(alignment) {
        return Err(cursor.damaged(format!("the offset of tensor {name:?} is not a multiple of {alignment}")));
    }
    let (dtype, format, len) = match types::lookup(id) {
        Some(types::Type { name: dtype, unit: (weights, bytes), format }) => {
            let cols = shape.last().copied().unwrap_or(1);
            if !cols.is_multiple_of(weights) {
                return Err(cursor.damaged(format!(
                    "tensor {name:?} has rows of {cols}, but {dtype} comes in blocks of {weights}"
                )));
            }
            (dtype.into(), format, count / weights * bytes)
        }
        // Only its first byte can be checked, and nothing of it will be read.
        None => (format!("the unknown ggml type {id}").into(), None, 1),
    };
    Ok((name, Tensor { dtype, format, shape, data: Extent { file: 0, offset, len } }))
}
