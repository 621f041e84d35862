//! Rows of tables come from the drive, so they must not wait for each other.

use std::sync::{Arc, Mutex};

use forebay_cpu::Isa;
use forebay_experts::{Files, ReadError, Source};
use forebay_format::Extent;
use forebay_program::Input;
use forebay_testbed::Case;

use crate::rig::{PLAIN, Rig, append, assert_same_bits, logits};

/// Each small extent in order, and whether it was waited for or only tried.
type Log = Arc<Mutex<Vec<(Extent, bool)>>>;

/// Two in three of its rows are not at hand.
struct Logged(Files, Log);

fn is_at_hand(extent: Extent) -> bool {
    (extent.offset / extent.len as u64).is_multiple_of(3)
}

impl Source for Logged {
    fn read_aligned(&self, extent: Extent, buffer: &mut [u8]) -> Result<(), ReadError> {
        self.0.read_aligned(extent, buffer)
    }

    fn read_small(&self, extent: Extent) -> Result<Vec<u8>, ReadError> {
        self.1.lock().unwrap().push((extent, true));
        self.0.read_small(extent)
    }

    fn try_small(&self, extent: Extent) -> Option<Vec<u8>> {
        self.1.lock().unwrap().push((extent, false));
        is_at_hand(extent).then(|| self.0.read_small(extent).unwrap())
    }

    fn bytes_read(&self) -> u64 {
        self.0.bytes_read()
    }
}

#[test]
fn n_gram_rows_are_asked_for_together_and_only_the_missing_are_waited_for() {
    for case in [Case::Qwen4Exp, Case::Qwen4ExpFp8, Case::Qwen4ExpGguf] {
        let (rig, log) = (Rig::new(case), Log::default());
        let source = |files| Arc::new(Logged(files, log.clone())) as _;
        let mut engine = rig.custom(PLAIN, Isa::best(), source, |cpu| Box::new(cpu));
        let want = logits(&mut rig.engine(PLAIN), &rig.tokens);
        assert_same_bits(&logits(&mut engine, &rig.tokens), &want, case);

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
            let (tried, waited) = rows.split_at(tokens.len() * heads);
            assert!(tried.iter().all(|&(_, waited)| !waited), "{case:?}");
            let missing = tried.iter().filter(|(row, _)| !is_at_hand(*row)).map(|&(row, _)| (row, true));
            assert_eq!(waited, missing.collect::<Vec<_>>(), "{case:?}");
        }
    }
}
