//! Recognising how a weight is quantised, from its type and the tensors beside it.

use forebay_format::{Format, Matrix, Scale};
use serde_json::{Map, Value};

use crate::Error;
use crate::tensors::{Tensor, Tensors};

/// Tensors that betray a scheme with no decoder here, by what they append to the weight's name.
const AFTER_WEIGHT: [(&str, &str); 7] = [
    ("_scale_2", "NVFP4"),
    ("_global_scale", "NVFP4"),
    ("_packed", "compressed-tensors' packed weights"),
    ("_blocks", "MXFP4 in `_blocks` and `_scales` tensors"),
    (".absmax", "bitsandbytes' 4-bit weights"),
    ("_zero_point", "integers with zero points"),
    ("_format", "bitsandbytes' 8-bit weights"),
];

/// The same, by what they append to the module's name.
const AFTER_MODULE: [(&str, &str); 4] = [
    (".qweight", "packed integers in `qweight`, as in AWQ and GPTQ"),
    (".scales", "packed weights with `scales`, as in MLX"),
    (".trellis", "EXL3"),
    (".q_weight", "EXL2"),
];

pub(crate) fn matrix(tensors: &Tensors, config: &Map<String, Value>, name: &str) -> Result<Matrix, Error> {
    let module = name.strip_suffix(".weight");
    let beside = |stem: Option<&str>, suffix: &str| tensors.get(&[stem?, suffix].concat());
    for (stem, signs) in [(Some(name), &AFTER_WEIGHT[..]), (module, &AFTER_MODULE[..])] {
        if let Some((_, scheme)) = signs.iter().find(|(suffix, _)| beside(stem, suffix).is_some()) {
            return Err(Error::unsupported(name, with_method(scheme, config)));
        }
    }

    let weight = tensors.require(name)?;
    let dtype = &*weight.dtype;
    if let Some(scales) = beside(Some(name), "_scale") {
        let scheme = format!("{dtype} with a `weight_scale` of {} {:?}", scales.dtype, scales.shape);
        return Err(Error::unsupported(name, with_method(&scheme, config)));
    }
    match (beside(module, ".scale"), beside(Some(name), "_scale_inv")) {
        (Some(scales), None) | (None, Some(scales)) => scaled(name, weight, scales, config),
        (Some(_), Some(_)) => Err(Error::unsupported(name, format!("{dtype} with two sets of scales"))),
        (None, None) if dtype == "F8_E4M3" => {
            Err(Error::unsupported(name, "FP8 without a `scale` or `weight_scale_inv` for each block"))
        }
        (None, None) => weight.plain_matrix(name),
    }
}

fn scaled(
    name: &str,
    weight: &Tensor,
    scales: &Tensor,
    config: &Map<String, Value>,
) -> Result<Matrix, Error> {
    let unsupported = |detail: &str| {
        let (dtype, shape) = (&weight.dtype, &weight.shape);
        Error::unsupported(
            name,
            format!("{dtype} {shape:?} with {} scales {:?}{detail}", scales.dtype, scales.shape),
        )
    };
    let (format, per_byte) = match (&*weight.dtype, &*scales.dtype) {
        ("F8_E4M3", "F32") => (Format::Fp8(Scale::F32), 1),
        ("F8_E4M3", "BF16") => (Format::Fp8(Scale::Bf16), 1),
        ("F8_E4M3", "F8_E8M0") => (Format::Fp8(Scale::E8m0), 1),
        ("I8" | "U8", "F8_E8M0") => (Format::Fp4, 2),
        _ => return Err(unsupported("")),
    };
    let (Some(plane), [outer @ .., rows, bytes]) = (format.scale_plane(), &*weight.shape) else {
        return Err(unsupported(""));
    };
    let (tile_rows, tile_cols, cols) = (plane.tile_rows, plane.tile_cols, bytes * per_byte);

    // Other block sizes can give the same grid, so the grid alone does not prove the size.
    if matches!(format, Format::Fp8(_))
        && let Some(block) = quantization(config, "weight_block_size")
        && *block != Value::from([tile_rows, tile_cols])
    {
        return Err(unsupported(&format!(" ({format} in blocks of {block}, not {tile_rows} x {tile_cols})")));
    }
    let grid = [outer, &[rows.div_ceil(tile_rows), cols.div_ceil(tile_cols)]].concat();
    if *scales.shape != grid || !cols.is_multiple_of(format.unit().0) {
        return Err(unsupported(&format!(
            " (not {format}'s one scale for each {tile_rows} x {tile_cols} block)"
        )));
    }
    // Flattened into rows, the next slice would begin in the middle of a block.
    if weight.rows() != *rows && !rows.is_multiple_of(tile_rows) {
        return Err(unsupported(&format!(
            " (stacked {format} matrices whose rows are no multiple of {tile_rows})"
        )));
    }
    Ok(Matrix { cols, scales: Some(scales.data), ..weight.matrix(name, format) })
}

fn with_method(scheme: &str, config: &Map<String, Value>) -> String {
    match quantization(config, "quant_method") {
        Some(method) => format!("{scheme} (quant_method {method})"),
        None => scheme.into(),
    }
}

fn quantization<'a>(config: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    let nested = || config.get("text_config")?.get("quantization_config");
    config.get("quantization_config").or_else(nested)?.get(key).filter(|value| !value.is_null())
}
