//! A fault is an error or a slower path, and never wrong logits.

use std::process::Command;
use std::sync::Mutex;

use forebay_device::Precision;
use forebay_engine::plan::Settings;
use forebay_engine::{Engine, Error, Feed, Logits};
use forebay_format::Format;
use forebay_program::Unary;

use crate::experts::bank;
use crate::probe::Probe;
use crate::rig::{GPU, Rig, Step, alone, each, fitting};

/// Set in a process that a test has started, to the emulator's settings.
const CHILD: &str = "FOREBAY_TEST_CHILD";

static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));

struct Warnings(Mutex<Vec<String>>);

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn warnings_about(word: &str) -> usize {
    WARNINGS.0.lock().unwrap().iter().filter(|warning| warning.contains(word)).count()
}

/// Runs the calling test again for each of the emulator's settings, since a process reads them once.
fn with_emulator(settings: &[String], test: impl FnOnce()) {
    if std::env::var_os(CHILD).is_some() {
        log::set_logger(&WARNINGS).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        assert_eq!(GPU.model(), "Emulated GPU");
        return test();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    each(settings, |settings| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([&name, "--exact", "--ignored"])
            .envs([CHILD, "FOREBAY_CUDA_EMULATOR"].map(|it| (it, settings)));
        let output = command.output().unwrap();
        let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success() && out.contains(" 1 passed"), "with {settings}:\n{out}{errors}");
    });
}

struct Scene {
    rig: Rig,
    steps: Vec<Step>,
    want: Vec<Vec<f32>>,
}

impl Scene {
    fn new() -> Self {
        let (rig, steps) =
            (bank(&[[Format::Q8_0; 3]], [6, 2], [64, 32]), alone(&[3, 1, 1, 1, 1, 2, 1, 1, 1, 1]));
        Self { want: rig.wanted(&steps, Precision::Fast), rig, steps }
    }

    fn settings(&self, vram_slots: Option<usize>) -> Settings {
        Settings { vram_slots, cpu_share: Some(0.5), ..fitting(&self.steps, Precision::Fast) }
    }

    fn engine(&self, vram_slots: Option<usize>) -> Engine {
        self.rig.on_gpu(self.settings(vram_slots), true)
    }

    fn assert_right(&self, engine: &mut Engine) {
        self.rig.assert_plays(engine, &self.steps, &self.want, engine.plan().settings.vram_slots);
    }

    /// Plays until a step fails. It must yield no logits, and those before it the right ones.
    fn assert_fails(&self, engine: &mut Engine) {
        let refused = std::env::var(CHILD).unwrap().starts_with("launch_fails");
        let cause = if refused { "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" } else { "CUDA_ERROR_LAUNCH_FAILED" };
        let mut sequences = [engine.start().unwrap()];
        for (step, want) in self.steps.iter().zip(&self.want) {
            let mut got = Vec::new();
            match self.rig.step(engine, &mut sequences, step, &mut got) {
                Ok(()) => self.rig.assert_same_bits(&got, want, "before the fault"),
                Err(error) => {
                    assert!(
                        matches!(error, Error::Device(_)) && error.to_string().contains(cause),
                        "{error}"
                    );
                    return assert!(got.is_empty());
                }
            }
        }
        panic!("no step failed");
    }
}

/// Faults in prefill, in graphs, and in waves between them.
fn at_many_launches(setting: &str) -> Vec<String> {
    (1..=20).map(|launch| format!("{setting}={launch}")).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_logits_that_are_not_finite_are_an_error() {
    let rig = Probe::rig("one infinity in many logits", |p| {
        let (plain, huge) = (p.input(3000)?, p.drawn(1, |random| if random.bool() { 1000.0 } else { 0.0 })?);
        let huge = p.map(huge, Unary::Exp)?;
        [("plain", plain), ("huge", huge)].into_iter().for_each(|(name, value)| p.show(name, value));
        Ok(())
    });
    let settings = fitting(&alone(&[3]), Precision::Fast);
    let outcomes = |mut engine: Engine| -> Vec<_> {
        let outcome = |text| {
            let (mut sequence, tokens) = (engine.start().unwrap(), rig.text(text, 0..1 + text % 3));
            let mut feeds = [Feed { sequence: &mut sequence, tokens: &tokens, logits: Logits::All }];
            engine.run(&mut feeds, &mut |_, _: &[f32]| {}).map_err(|error| error.to_string())
        };
        (0..24).map(outcome).collect()
    };
    let want = outcomes(rig.on_cpu(settings));
    assert!(want.iter().any(Result::is_ok) && want.iter().any(Result::is_err));
    assert_eq!(outcomes(rig.on_gpu(settings, true)), want);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_too_little_memory_is_an_error_with_figures() {
    let (scene, total) = (Scene::new(), GPU.memory().unwrap().1);
    let error = scene.rig.allotted(scene.settings(None), true, |it| it.scratch += 2 * total).err().unwrap();
    let Error::Device(forebay_device::Error::OutOfVram { bytes, free, .. }) = error else {
        panic!("{error}")
    };
    assert!(bytes > 2 * total && free <= total);
    assert!(
        [bytes, free, total].iter().all(|figure| error.to_string().contains(&figure.to_string())),
        "{error}"
    );
    scene.assert_right(&mut scene.engine(None));
}

#[test]
#[ignore = "needs a GPU"]
fn emulated_memory_stays_within_the_plan() {
    with_emulator(&[String::new()], || {
        let (rig, steps) = (bank(&[[Format::Q8_0; 3]], [64, 2], [512, 256]), alone(&[2, 1]));
        let plain = fitting(&steps, Precision::Fast);
        let plan = rig.on_gpu(plain, true).plan().stages[0].plan.vram.clone().unwrap();
        let vram = plan.fixed.overhead + 40 * plan.slot_bytes;
        let before = GPU.memory().unwrap().0;
        let mut engine = rig.on_gpu(Settings { vram: Some(vram), ..plain }, true);
        rig.assert_plays(&mut engine, &steps, &rig.wanted(&steps, Precision::Fast), vram);
        let used = before - GPU.memory().unwrap().0;
        assert!(
            used > 30 * plan.slot_bytes && used + forebay_cuda::context_bytes(&GPU) <= vram,
            "{used} of {vram}"
        );
        drop(engine);
        assert_eq!(GPU.memory().unwrap().0, before);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn emulated_failed_graph_falls_back_once() {
    with_emulator(&["graphs_fail".into()], || {
        let scene = Scene::new();
        for (engines, vram_slots) in [(1, None), (2, Some(2))] {
            scene.assert_right(&mut scene.engine(vram_slots));
            assert_eq!(warnings_about("graph"), engines);
        }
        scene.assert_right(&mut scene.rig.on_gpu(scene.settings(None), false));
        assert_eq!(warnings_about("graph"), 2);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn emulated_refused_launch_is_an_error_and_alters_no_later_run() {
    with_emulator(&at_many_launches("launch_fails"), || {
        let scene = Scene::new();
        let mut engine = scene.engine(Some(2));
        scene.assert_fails(&mut engine);
        scene.assert_right(&mut engine);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn emulated_failed_kernel_is_an_error_from_then_on() {
    with_emulator(&at_many_launches("kernel_fails"), || {
        let scene = Scene::new();
        let mut engine = scene.engine(Some(2));
        scene.assert_fails(&mut engine);
        if let Ok(sequence) = engine.start() {
            let mut got = Vec::new();
            assert!(scene.rig.step(&mut engine, &mut [sequence], &scene.steps[0], &mut got).is_err());
            assert!(got.is_empty());
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn emulated_faults_with_settled_experts() {
    let settings = ["launch_fails=2", "launch_fails=12", "kernel_fails=2", "kernel_fails=12"];
    with_emulator(&settings.map(String::from), || {
        let scene = Scene::new();
        scene.assert_fails(&mut scene.engine(None));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn emulated_refused_pinning_changes_nothing() {
    with_emulator(&["pinning_fails".into()], || {
        let scene = Scene::new();
        let mut engine = scene.engine(Some(2));
        scene.assert_right(&mut engine);
        engine.preload(&|_| true, &mut |_| {}).unwrap();
        scene.assert_right(&mut engine);
        assert_eq!((engine.traffic().unwrap().pinned_bytes, warnings_about("page-locked")), (0, 1));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn emulated_unified_memory_runs() {
    with_emulator(&["integrated".into()], || {
        assert!(GPU.is_integrated());
        let scene = Scene::new();
        for vram_slots in [Some(1), Some(4), None] {
            let mut engine =
                scene.rig.on_gpu(Settings { cpu_share: None, ..scene.settings(vram_slots) }, true);
            scene.assert_right(&mut engine);
            assert_eq!(engine.traffic().unwrap().cpu_experts, 0);
        }
    });
}
