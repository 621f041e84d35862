//! Against the logits that transformers computed.

use forebay_device::Precision;
use forebay_engine::plan::Settings;
use forebay_testbed::Case;

use crate::rig::{PLAIN, Rig, logits};

#[test]
fn every_case_matches_its_reference() {
    for case in Case::ALL {
        let rig = Rig::new(case);
        let [exact, fast] = [Precision::Exact, Precision::Fast].map(|precision| {
            let mut errors =
                case.row_errors(&logits(&mut rig.engine(Settings { precision, ..PLAIN }), &rig.tokens));
            errors.sort_by(f32::total_cmp);
            errors
        });
        let (worst, median) = (exact[exact.len() - 1], fast[fast.len() / 2]);
        assert!(
            worst < 1e-3 && median < 0.3,
            "{case:?}: exact is off by {worst}, and fast's median row by {median}"
        );
    }
}
