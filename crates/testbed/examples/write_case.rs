//! Writes a test model. With no arguments it lists the names. With a name and a folder it prints the path
//! to open. With a seed as well, it writes other weights and prints what the reference script needs.

use std::path::Path;

use forebay_testbed::Case;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let find = |name: &str| {
        Case::ALL.into_iter().find(|case| case.name() == name).ok_or(format!("no case is named {name}"))
    };
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => Case::ALL.iter().for_each(|case| println!("{}", case.name())),
        [name, dir] => println!("{}", find(name)?.write(Path::new(dir)).display()),
        [name, dir, seed] => println!("{}", find(name)?.write_draft(Path::new(dir), seed.parse()?)),
        _ => return Err("usage: write_case [NAME FOLDER [SEED]]".into()),
    }
    Ok(())
}
