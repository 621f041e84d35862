//! The header of one safetensors file.
//!
//! The `safetensors` crate refuses a whole file for one type that it does not know, and keeps only the
//! last of two tensors with one name.

use std::borrow::Cow;
use std::path::Path;

use forebay_format::{Extent, Format};
use serde::Deserialize;

use crate::Error;
use crate::file::Cursor;
use crate::json::{Members, without_mark};
use crate::layout::is_header_dump;
use crate::store::Store;
use crate::tensors::{Tensor, Tensors, elements};

/// Each type's name, its bits, and its format if it needs no scales.
const TYPES: [(&str, usize, Option<Format>); 20] = [
    ("F8_E8M0", 8, None),
    ("F8_E4M3", 8, None),
    ("I8", 8, None),
    ("U8", 8, None),
    ("BF16", 16, Some(Format::Bf16)),
    ("F16", 16, Some(Format::F16)),
    ("F32", 32, Some(Format::F32)),
    ("I32", 32, Some(Format::I32)),
    ("I64", 64, Some(Format::I64)),
    ("F4", 4, None),
    ("F6_E2M3", 6, None),
    ("F6_E3M2", 6, None),
    ("BOOL", 8, None),
    ("F8_E5M2", 8, None),
    ("I16", 16, None),
    ("U16", 16, None),
    ("U32", 32, None),
    ("U64", 64, None),
    ("F64", 64, None),
    ("C64", 64, None),
];

#[derive(Deserialize)]
struct Entry<'a> {
    #[serde(borrow)]
    dtype: Cow<'a, str>,
    shape: Box<[usize]>,
    data_offsets: (usize, usize),
}

pub(super) fn read(store: Store, path: &Path, tensors: &mut Tensors) -> Result<(), Error> {
    let mut cursor = Cursor::open(store, path)?;
    let len = if is_header_dump(path) { cursor.size } else { cursor.u64()? };
    let text = cursor.bytes(len)?;
    let Members(entries) = serde_json::from_slice(without_mark(&text))
        .map_err(|cause| cursor.damaged(format!("its header is not a table of tensors ({cause})")))?;
    let checked = entries.into_iter().map(|(name, entry)| check(&cursor, &name, entry).map(|t| (name, t)));
    let end = tensors.add_file(&cursor, cursor.position, checked.collect::<Result<_, _>>()?)?;
    // A badly resumed download repeats bytes, which shifts every later tensor.
    if end < cursor.size {
        return Err(cursor.damaged(format!("it has {} bytes, but its header calls for {end}", cursor.size)));
    }
    Ok(())
}

fn check(cursor: &Cursor, name: &str, entry: Entry) -> Result<Tensor, Error> {
    let Entry { dtype, shape, data_offsets: (begin, end) } = entry;
    let count = elements(cursor, name, &shape)?;
    let known = TYPES.iter().find(|(known, ..)| *known == dtype);
    let len = end.saturating_sub(begin);
    if len == 0 || known.is_some_and(|(_, bits, _)| (count * bits).div_ceil(8) != len) {
        return Err(cursor.damaged(format!(
            "tensor {name:?} is {} {shape:?}, which does not match its offsets {begin}..{end}",
            dtype.escape_debug()
        )));
    }
    let (dtype, format) = match known {
        Some(&(dtype, _, format)) => (dtype.into(), format),
        None => (dtype.escape_debug().to_string().into(), None),
    };
    Ok(Tensor { dtype, format, shape, data: Extent { file: 0, offset: begin as u64, len } })
}
