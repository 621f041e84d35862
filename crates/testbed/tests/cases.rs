//! The test models and their references stay in step.

use forebay_testbed::Case;

/// FNV-1a over the names and bytes of a case's files.
fn fingerprint(case: Case) -> u64 {
    let dir = tempfile::tempdir().unwrap();
    assert!(case.write(dir.path()).exists());
    let mut files: Vec<_> = dir.path().join(case.name()).read_dir().unwrap().map(Result::unwrap).collect();
    files.sort_by_key(|file| file.file_name());
    let bytes = files
        .iter()
        .flat_map(|file| [file.file_name().into_encoded_bytes(), std::fs::read(file.path()).unwrap()]);
    bytes
        .flatten()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Tells a change in the writer, or a platform on which it differs, from a fault in the engine.
#[test]
fn the_files_are_those_that_the_references_came_from() {
    let expected = [
        0xb4b4_61d5_1c87_1229,
        0x9979_41c1_b759_26eb,
        0x9dc9_f745_72c5_9e94,
        0x6530_96db_a282_97ff,
        0x9d61_0bf0_101f_eff4,
        0x1b9e_47af_d344_6079,
        0x2540_658e_0eb2_6e7f,
        0x7008_d7a0_483f_fc19,
        0x4af0_b4d4_fa86_02e3,
        0x1cab_d289_868b_cc7d,
        0x17cc_bb73_dd69_64c8,
        0x41b2_73b1_71ca_921c,
        0x5df0_c327_0c70_7c92,
        0x81f5_a3cf_aac4_4e8e,
        0xeab1_898e_c9c0_c207,
        0x2373_7f97_e86c_6cea,
        0x284f_c27d_d0d2_f548,
        0x257b_74e1_efdb_862c,
        0x5bd3_a858_6757_fa46,
        0x4a6e_51f6_97ca_d443,
        0xfa8c_0f46_f4db_3e4e,
        0x9e99_835c_0df5_798f,
        0x86da_642b_badc_b2b7,
    ];
    let found = Case::ALL.map(fingerprint);
    assert_eq!(found, expected, "run scripts/reference_logits.py, then expect {found:#x?}");
}

#[test]
fn row_errors_notice_a_fault_in_any_row() {
    for case in Case::ALL {
        let rows = case.tokens().len();
        let mut logits = vec![0.0; rows * Case::VOCAB];
        case.reference_logits().into_iter().for_each(|(index, value)| logits[index] = value);
        assert_eq!(case.row_errors(&logits), vec![0.0; rows]);
        assert_eq!(case.row_errors(&logits[..37 * Case::VOCAB]), [0.0; 37]);

        logits.iter_mut().for_each(|logit| *logit -= 0.5);
        logits[1] = f32::NAN;
        let errors = case.row_errors(&logits);
        assert!(errors[0].is_infinite() && errors[1..].iter().all(|error| (error - 0.5).abs() < 1e-5));
    }
}
