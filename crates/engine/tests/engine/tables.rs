//! Rows of tables come from the drive, so they must not wait for each other.

use std::sync::{Arc, Mutex};

use forebay_cpu::Isa;
use forebay_experts::{Files, ReadError, Source};
use forebay_format::Extent;
use forebay_program::Input;
use forebay_testbed::Case;

use crate::rig::{PLAIN, Rig, append};

/// Each small extent in order, and whether it was read or only announced.
type Log = Arc<Mutex<Vec<(Extent, bool)>>>;

struct Logged(Files, Log);

impl Source for Logged {
    fn read_aligned(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError> {
        self.0.read_aligned(extent, buffer)
    }

    fn read_small(&self, extent: Extent) -> Result<Vec<u8>, ReadError> {
        self.1.lock().unwrap().push((extent, true));
        self.0.read_small(extent)
    }

    fn expect_small(&self, extent: Extent) {
        self.1.lock().unwrap().push((extent, false));
        self.0.expect_small(extent);
    }

    fn bytes_read(&self) -> u64 {
        self.0.bytes_read()
    }
}

#[test]
fn all_n_gram_rows_of_a_token_are_asked_for_before_the_first_is_read() {
    for case in [Case::Qwen4Exp, Case::Qwen4ExpFp8, Case::Qwen4ExpGguf] {
        let (rig, log) = (Rig::new(case), Log::default());
        let source = |files| Arc::new(Logged(files, log.clone())) as _;
        let mut engine = rig.custom(PLAIN, Isa::best(), source, |cpu| Box::new(cpu));
        let mut sequence = engine.start().unwrap();
        let ngrams = rig.program.inputs.iter().find_map(|(_, input)| match input {
            Input::Ngrams(table, hash) => Some((table, hash.sizes.count())),
            _ => None,
        });
        let (table, heads) = ngrams.unwrap();
        let is_row = |row: &Extent| {
            table.0.iter().map(|part| part.data).any(|part| {
                part.file == row.file && (part.offset..part.offset + part.len as u64).contains(&row.offset)
            })
        };
        for tokens in [&rig.tokens[..5], &rig.tokens[5..6]] {
            log.lock().unwrap().clear();
            append(&mut engine, &mut sequence, tokens).unwrap();
            let rows: Vec<_> = log.lock().unwrap().iter().copied().filter(|(row, _)| is_row(row)).collect();
            let first = &rows[..tokens.len() * heads];
            let phases = [false, true].map(|read| first.iter().map(move |&(row, _)| (row, read)));
            assert_eq!(rows, phases.into_iter().flatten().collect::<Vec<_>>(), "{case:?}");
        }
    }
}
