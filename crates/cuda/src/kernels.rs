//! The kernels that one program needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use forebay_device::Error;
use forebay_format::{Format, IQ1_GRID, IQ2_S_GRID, IQ2_XS_GRID, IQ2_XXS_GRID, IQ3_S_GRID, IQ3_XXS_GRID};
use forebay_program::Program;

use crate::driver::{Function, Gpu, Module, Pinned};

/// The matrix products of one format.
#[derive(Clone, Copy)]
pub struct Products {
    pub integer_lone: Function,
    pub integer_few: Function,
    pub integer_many: Function,
    pub float_tall: Function,
    pub float_few: Function,
    pub float_many: Function,
    pub transposed: Function,
}

pub struct Kernels {
    pub rows: Function,
    /// By whether a thread has four columns rather than one.
    pub strands: [Function; 2],
    /// By whether spans are apart, and then whether a block has 32 heads rather than 8.
    pub attend: [[Function; 2]; 2],
    pub merge: Function,
    pub score: Function,
    pub choose: Function,
    pub delta_rule: Function,
    pub group: Function,
    pub activate: Function,
    pub deliver: Function,
    pub inspect: Function,
    pub products: BTreeMap<Format, Products>,
    _modules: BTreeMap<String, Module>,
}

/// A format's struct in `kernels/formats` has the name of its variant.
fn module_of(format: Format) -> String {
    match format {
        Format::Fp8(_) | Format::Fp8Whole(_) => "products_Fp8".into(),
        _ => format!("products_{format:?}"),
    }
}

/// The codebooks, in the order of `Grid` in `kernels/formats/grids.cuh`.
pub fn grids() -> Vec<u8> {
    let eights = [&IQ1_GRID[..], &IQ2_XXS_GRID, &IQ2_XS_GRID, &IQ2_S_GRID].map(bytemuck::cast_slice);
    let fours = [&IQ3_XXS_GRID[..], &IQ3_S_GRID].map(bytemuck::cast_slice);
    [eights.concat(), fours.concat()].concat()
}

/// Checks what a driver that starts may still refuse, as in some containers: to compile kernels and to lock pages.
pub fn try_out(gpu: &Arc<Gpu>) -> Result<(), Error> {
    Module::load(gpu, "experts", gpu.architecture())?;
    Pinned::new(gpu, 1).map(drop)
}

impl Kernels {
    /// The driver compiles a module the first time that it meets it, which takes seconds, so each has a thread.
    pub fn load(gpu: &Arc<Gpu>, program: &Program) -> Result<Self, Error> {
        let experts = program.banks.iter().flat_map(|bank| &bank.experts).flat_map(|it| it.matrices());
        let formats: BTreeSet<_> = program.weights.iter().chain(experts).map(|it| it.format).collect();
        let mut names: BTreeSet<_> = formats.iter().map(|&format| module_of(format)).collect();
        names.extend(["rows", "strands", "attention", "delta", "experts"].map(String::from));
        let modules: BTreeMap<_, _> = std::thread::scope(|scope| {
            let load = |name: String| Ok((Module::load(gpu, &name, gpu.architecture())?, name));
            let start = |name| std::thread::Builder::new().spawn_scoped(scope, move || load(name));
            let threads: Vec<_> = names.into_iter().map(start).collect();
            let loaded = threads.into_iter().map(|thread| {
                thread.map_err(Error::Thread)?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            loaded.map(|result| result.map(|(module, name)| (name, module))).collect::<Result<_, Error>>()
        })?;

        let find = |module: &str, name: &str| modules[module].function(name);
        let products = formats.into_iter().map(|format| {
            let find = |name| find(&module_of(format), name);
            let products = Products {
                integer_lone: find("integer_one_token")?,
                integer_few: find("integer_few_tokens")?,
                integer_many: find("integer_many_tokens")?,
                float_tall: find("float_one_token")?,
                float_few: find("float_few_tokens")?,
                float_many: find("float_many_tokens")?,
                transposed: find("transposed")?,
            };
            Ok((format, products))
        });
        Ok(Self {
            rows: find("rows", "rows")?,
            strands: [find("strands", "single_columns")?, find("strands", "four_columns")?],
            attend: [
                [find("attention", "attend_8")?, find("attention", "attend_32")?],
                [find("attention", "attend_apart_8")?, find("attention", "attend_apart_32")?],
            ],
            merge: find("attention", "merge")?,
            score: find("attention", "score")?,
            choose: find("attention", "choose")?,
            delta_rule: find("delta", "delta_rule")?,
            group: find("experts", "group")?,
            activate: find("experts", "activate")?,
            deliver: find("experts", "deliver")?,
            inspect: find("experts", "inspect")?,
            products: products.collect::<Result<_, Error>>()?,
            _modules: modules,
        })
    }
}
