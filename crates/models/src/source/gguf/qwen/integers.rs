//! A key's list of integers as a matrix, since a program names all data by where it lies.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use forebay_checkpoint::Checkpoint;
use forebay_format::{Extent, Format, Matrix};

use crate::source::Setting;
use crate::{Error, Result};

// GGUF's codes for types of values.
const ARRAY: u32 = 9;
const UINT64: u32 = 10;
const INT64: u32 = 11;

/// The one-row matrix that a list of 64-bit integers forms inside the first file's header.
pub fn locate(checkpoint: &Checkpoint, setting: &Setting) -> Result<Matrix> {
    let (key, cols, path) = (setting.label(), setting.list()?.len(), &checkpoint.files()[0]);
    let entry = [&(key.len() as u64).to_le_bytes(), key.as_bytes(), &ARRAY.to_le_bytes()].concat();
    let (item, offset) = items(path, &entry).map_err(|reason| Error::Read { path: path.clone(), reason })?;
    if !matches!(item, UINT64 | INT64) {
        return Err(setting.invalid("a list of 64-bit integers"));
    }
    let data = Extent { file: 0, offset, len: cols * size_of::<i64>() };
    Ok(Matrix { name: key.into(), format: Format::I64, rows: 1, cols, data, scales: None, factor: None })
}

/// The type and the offset of the items of the array whose entry begins with these bytes.
fn items(path: &Path, entry: &[u8]) -> io::Result<(u32, u64)> {
    let mut file = BufReader::new(File::open(path)?);
    let (mut latest, mut end) = (VecDeque::from(vec![0; entry.len()]), 0);
    while !latest.iter().eq(entry) {
        let mut byte = [0];
        file.read_exact(&mut byte)?;
        latest.pop_front();
        latest.extend(byte);
        end += 1;
    }
    let mut item = [0; 4];
    file.read_exact(&mut item)?;
    // The count follows the type.
    Ok((u32::from_le_bytes(item), end + 4 + 8))
}
