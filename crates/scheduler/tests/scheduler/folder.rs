//! State on disk.

use std::fs;
use std::path::{Path, PathBuf};

use forebay_device::Precision;
use forebay_engine::plan::Settings;
use forebay_engine::{Feed, Logits, NUMERICS};
use forebay_prefix::Folder;
use forebay_scheduler::Queue;
use forebay_testbed::Case;

use crate::rig::{KINDS, Rig, job, random, recorder, roomy, settings, submit};

const AMPLE: u64 = 1 << 30;

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    files.sort();
    files
}

/// The cached tokens of one request to a newly started scheduler.
fn visit(rig: &Rig, settings: Settings, folder: &Path, prompt: &[u32]) -> usize {
    rig.serve(settings, Some((folder, AMPLE)), |client| client.cached(prompt))
}

#[test]
fn state_outlasts_a_restart_and_only_its_owner_can_read_it() {
    for (case, ram) in KINDS.into_iter().zip([0, 0, 64 << 20]) {
        let (rig, prompt) = (Rig::new(case), random(0, 601));
        let folder = rig.folder.path().join("new/state");
        assert_eq!(visit(&rig, settings(2, ram), &folder, &prompt), 0);
        let other = Settings { chunk: Some(7), slots: Some(3), context: Some(700), ..roomy() };
        assert!(visit(&rig, other, &folder, &prompt) >= 598, "{case:?}");
        // On Windows they inherit their rights.
        #[cfg(unix)]
        for path in files(&folder).into_iter().chain([folder]) {
            use std::os::unix::fs::PermissionsExt;
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
        }
    }
}

#[test]
fn any_damage_costs_only_the_cache() {
    let (rig, prompt) = (Rig::new(Case::DeepseekV4Gguf), random(0, 300));
    let folder = rig.folder.path().join("state");
    visit(&rig, roomy(), &folder, &prompt);
    let sound: Vec<_> = files(&folder).into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect();
    type Damage = fn(&mut Vec<u8>, &[u8]);
    let damages: [Damage; 6] = [
        |bytes, _| bytes[8] += 1,
        |bytes, _| bytes[53] ^= 1,
        |bytes, _| *bytes.iter_mut().nth_back(2000).unwrap() ^= 1,
        |bytes, _| bytes.truncate(bytes.len() - 1),
        |bytes, _| bytes.clear(),
        |bytes, other| *bytes = other.to_vec(),
    ];
    for damage in damages {
        let mut least = usize::MAX;
        for (index, (bytes, path)) in sound.iter().enumerate() {
            sound.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
            let mut bytes = bytes.clone();
            damage(&mut bytes, &sound[(index + 1) % sound.len()].0);
            fs::write(path, bytes).unwrap();
            least = least.min(visit(&rig, roomy(), &folder, &prompt));
        }
        assert_eq!(least, 0);
        assert_eq!(visit(&rig, roomy(), &folder, &prompt), 297, "the damage was not mended");
    }
}

#[test]
fn a_turn_under_way_leaves_the_last_one_on_disk() {
    let (rig, prompt) = (Rig::new(Case::DeepseekV4Gguf), random(0, 100));
    let [folder, killed] = ["state", "killed"].map(|name| rig.folder.path().join(name));
    rig.serve(roomy(), Some((&folder, AMPLE)), |client| client.ask(&prompt, 1));
    fs::create_dir(&killed).unwrap();
    rig.serve(roomy(), Some((&folder, AMPLE)), |client| {
        // What a kill would leave as the next turn's reply begins.
        let ((mut recorder, pending), from, to) = (recorder(1), folder.clone(), killed.clone());
        recorder.hook = Box::new(move || {
            files(&from)
                .iter()
                .for_each(|path| fs::hard_link(path, to.join(path.file_name().unwrap())).unwrap());
        });
        client.inbox.submit(job(&[prompt.clone(), random(1, 50)].concat(), recorder)).unwrap();
        pending.wait();
    });
    assert_eq!(visit(&rig, roomy(), &killed, &prompt), 97);
}

#[test]
fn a_folder_that_vanishes_costs_only_the_cache() {
    let (rig, prompt) = (Rig::new(Case::Qwen4ExpGguf), random(0, 300));
    let folder = rig.folder.path().join("state");
    visit(&rig, roomy(), &folder, &prompt);
    rig.serve(settings(1, 0), Some((&folder, AMPLE)), |client| {
        fs::remove_dir_all(&folder).unwrap();
        assert_eq!([client.cached(&prompt), client.cached(&prompt)], [0, 0]);
    });
}

#[test]
fn state_of_other_weights_or_another_precision_is_ignored_and_kept() {
    let (rig, prompt) = (Rig::new(Case::Granite), random(0, 40));
    let folder = rig.folder.path().join("state");
    visit(&rig, roomy(), &folder, &prompt);
    let exact = Settings { precision: Precision::Exact, ..roomy() };
    assert_eq!(
        rig.serve(exact, Some((&folder, AMPLE)), |client| submit(client.inbox, &prompt, 1).wait().cached),
        0
    );

    let other = Rig::new(Case::Granite);
    assert_eq!(visit(&other, roomy(), &folder, &prompt), 39, "the path is no part of the key");
    let changed = Rig::new(Case::Granite);
    let data = changed.program.banks[0].experts[1].up.data;
    forebay_testbed::overwrite(&changed.files[data.file], data.offset + data.len as u64 - 2, &[0; 2]);
    assert_eq!(visit(&changed, roomy(), &folder, &prompt), 0);
    assert_eq!(visit(&rig, roomy(), &folder, &prompt), 39);
}

#[test]
fn the_folder_keeps_to_its_size_and_to_its_own_files() {
    let rig = Rig::new(Case::DeepseekV4Gguf);
    let (folder, layout) = (rig.folder.path().join("state"), rig.layout());
    visit(&Rig::new(Case::Granite), roomy(), &folder, &random(0, 600));
    let foreign = files(&folder);
    let [notes, partial] =
        ["notes.state".into(), format!("{}.1.partial", "0".repeat(64))].map(|it: String| folder.join(it));
    [&notes, &partial].into_iter().for_each(|path| fs::write(path, "").unwrap());

    let size = || files(&folder).iter().map(|path| path.metadata().unwrap().len()).sum::<u64>();
    let ample = 4 * (layout.page_bytes() + layout.block_bytes()) as u64;
    for limit in [ample, ample / 2] {
        rig.serve(settings(1, 0), Some((&folder, limit)), |client| {
            (0..6).for_each(|seed| drop(client.ask(&random(seed, 200), 1)));
        });
        assert!((limit / 2..=limit).contains(&size()), "{} of {limit}", size());
    }
    assert!(notes.exists() && !partial.exists() && !foreign.iter().all(|path| path.exists()));
    assert!(Folder::open(&notes, AMPLE).is_err_and(|error| error.to_string().contains("--state-dir")));
}

/// Stored state is only as good as the arithmetic that made it.
#[test]
fn a_change_of_arithmetic_comes_with_a_new_numerics_version() {
    let digest = |case: Case| {
        let rig = Rig::new(case);
        let bits = [Precision::Fast, Precision::Exact].map(|precision| {
            let (mut engine, mut sum) = (rig.engine(Settings { precision, ..settings(1, 0) }), 0u32);
            let feed =
                Feed { sequence: &mut engine.start().unwrap(), tokens: &case.tokens(), logits: Logits::Last };
            let mut add =
                |_, row: &[f32]| sum = row.iter().fold(0, |sum, it| sum.rotate_left(5) ^ it.to_bits());
            engine.run(&mut [feed], &mut add).unwrap();
            sum
        });
        bits[0] ^ bits[1]
    };
    let cases =
        [Case::GraniteGguf, Case::DeepseekV4, Case::DeepseekV32Gguf, Case::Qwen3MoeGguf, Case::Qwen4ExpGguf];
    assert_eq!(
        (NUMERICS, cases.map(digest)),
        (1, [1976015738, 1997643880, 1469840176, 1152256940, 2557522095]),
        "raise NUMERICS, and record the new digests with it"
    );
}
