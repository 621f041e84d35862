//! Prints this machine's limits as JSON: `cargo run --release --example limits -- THREADS`.

use std::num::NonZeroUsize;

use forebay_cpu::Limits;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let threads: NonZeroUsize = std::env::args().nth(1).ok_or("give a number of threads")?.parse()?;
    let limits = Limits::measure(threads.get())?.ok_or("this processor has no vector kernels")?;
    let Limits { ram_bytes, float_products, integer_products } = limits;
    println!(r#"{{"ram": {ram_bytes:.0}, "float": {float_products:.0}, "integer": {integer_products:.0}}}"#);
    Ok(())
}
