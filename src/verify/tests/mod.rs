//! Each check fails on a planted fault and says where, and passes without it.

pub mod faults;

use std::num::NonZeroUsize;
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use faults::{Fault, RULE};
use forebay_program::{Op, Program};
use forebay_testbed::Case;

use super::setup::{Gpu, Setup};
use super::trace::{divergence, largest_difference};
use super::{Audience, Row, Status, Verification, checks};
use crate::{Device, Model, Options, Precision};

const TOKENS: usize = 24;

impl Audience for Vec<Row> {
    fn progress(&mut self, share: f64, _: Duration) -> ControlFlow<()> {
        assert!((0.0..=1.0).contains(&share));
        ControlFlow::Continue(())
    }

    fn note(&mut self, _: &str) {}

    fn row(&mut self, row: Row) {
        self.push(row);
    }
}

struct Rig {
    _folder: tempfile::TempDir,
    model: Model,
    program: Program,
    options: Options,
}

impl Rig {
    /// On the CPU, a `cpu_share` marks the runs that stand in for a GPU's.
    fn new(case: Case, device: Device) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let model = Model::open(case.write(folder.path())).unwrap();
        let cpu_share = Some(if device == Device::Cpu { 1.0 } else { 0.0 });
        let (threads, context) = (NonZeroUsize::new(1), NonZeroUsize::new(256));
        let options = Options { device, cpu_share, threads, context, ..Options::default() };
        Self { _folder: folder, program: model.program(&options).unwrap(), model, options }
    }

    fn layer(&self, layer: usize) -> Range<usize> {
        self.program.nodes_of(layer..layer + 1)
    }

    /// A layer's first node of a kind.
    fn node(&self, layer: usize, kind: fn(&Op) -> bool) -> usize {
        self.layer(layer).find(|&node| kind(&self.program.nodes[node].op)).unwrap()
    }

    /// The row of the check whose name has this word.
    fn row(&self, word: &str, rule: impl Fn(&Program, &Options) -> Option<Fault> + 'static) -> Row {
        RULE.set(Some(Box::new(rule)));
        let mut rows = Vec::new();
        let mut all = Verification::new(&self.model, &self.options, TOKENS, None, &mut rows).unwrap();
        if self.options.device == Device::Cpu && ["replay", "with cpu"].contains(&word) {
            let gpu = Gpu { device: Device::Cpu, model: String::new(), driver_bytes: 0, vram: None };
            let setup =
                Setup { gpus: vec![gpu], ..Setup::of(&all.lab.plan(&self.options, 1, None).unwrap()) };
            all.checks = checks::all(&self.options, Ok(&setup), TOKENS);
        }
        all.checks.retain(|check| check.name.contains(word));
        all.run().unwrap();
        assert_eq!(rows.len(), 1);
        rows.remove(0)
    }

    /// The fault strikes the runs that `when` picks, and is to be found at `node`, whose op has this name.
    #[track_caller]
    fn catches(&self, word: &str, fault: Fault, when: fn(&Options) -> bool, (node, op): (usize, &str)) {
        let sound = self.row(word, |_, _| None);
        assert_eq!(sound.status, Status::Pass, "{sound}");
        let row = self.row(word, move |_, options| when(options).then_some(fault));
        println!("{row}");
        let layer = self.program.layers.iter().rposition(|&first| first <= node).unwrap();
        let place = format!("first at layer {layer}, op {}: {op}", node - self.layer(layer).start);
        assert!(row.status == Status::Fail && row.to_string().contains(&place), "{row}\nis not {place}");
        assert_eq!(row.detail.contains("--precision exact"), word == "fast", "{row}");
        assert!(row.location.is_some_and(|it| it.layer == Some(layer) && it.op == op));
    }
}

fn on_gpu(options: &Options) -> bool {
    options.cpu_share.is_some()
}

fn is_weigh(op: &Op) -> bool {
    matches!(op, Op::Weigh { .. })
}

fn the_four_faults_are_located(device: Device) {
    let rig = Rig::new(Case::DeepseekV4Gguf, device);

    // The fault is in every run, and harmless until a slot is refilled.
    let experts = rig.node(2, |op| matches!(op, Op::Experts { .. }));
    rig.catches("starved", Fault::SlotOverwritten(experts), |_| true, (experts, "Experts"));

    let rope = rig.node(0, |op| matches!(op, Op::Rope(..)));
    rig.catches("replay", Fault::StaleAngles, |it| it.graphs != Some(false), (rope, "Rope"));

    let remix = rig.node(1, |op| matches!(op, Op::Mix { base: Some(_), parts: 1, .. }));
    rig.catches("with cpu", Fault::SixteenBits(remix), on_gpu, (remix, "Mix"));

    let weigh = rig.node(2, is_weigh);
    rig.catches("with cpu", Fault::ScaledTwice(weigh), on_gpu, (weigh, "Weigh"));
}

#[test]
fn the_four_faults_are_located_on_a_stand_in_for_a_gpu() {
    the_four_faults_are_located(Device::Cpu);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn gpu_has_the_four_faults_located() {
    the_four_faults_are_located(Device::Cuda(0));
}

#[test]
#[ignore = "needs Vulkan"]
fn vulkan_has_the_four_faults_located() {
    the_four_faults_are_located(Device::Vulkan(0));
}

#[test]
fn lost_state_is_located_at_its_first_reader() {
    let rig = Rig::new(Case::Qwen4Exp, Device::Cpu);
    let reader = (rig.node(0, |op| matches!(op, Op::Conv { .. })), "Conv");
    rig.catches("batched", Fault::BlocksSwapped, |_| true, reader);
    rig.catches("chunked", Fault::WindowsLost, |_| true, reader);
    rig.catches("restored", Fault::BlockNotRestored, |_| true, reader);
}

#[test]
fn a_short_chunk_is_compared_with_a_whole_prompt() {
    let mut rig = Rig::new(Case::DeepseekV4, Device::Cpu);
    rig.options.chunk = NonZeroUsize::new(5);
    let reader = (rig.node(0, |op| matches!(op, Op::Attend(_))), "Attend");
    rig.catches("chunked", Fault::WindowsLost, |_| true, reader);
}

#[test]
fn a_fault_of_fast_alone_is_located_above_its_rounding() {
    let rig = Rig::new(Case::DeepseekV3Gguf, Device::Cpu);
    let weigh = rig.node(1, is_weigh);
    rig.catches("fast", Fault::ScaledTwice(weigh), |it| it.precision == Precision::Fast, (weigh, "Weigh"));
}

#[test]
fn a_rounded_product_is_located_in_each_architecture() {
    use Case::*;
    for case in [GraniteGguf, DeepseekV2Lite, DeepseekV32Gguf, DeepseekV4Nvfp4, Qwen3Moe, Qwen4ExpMerged] {
        let rig = Rig::new(case, Device::Cpu);
        let product = rig.node(rig.program.layers.len() - 1, |op| matches!(op, Op::MatMul { .. }));
        rig.catches("starved", Fault::SixteenBits(product), |it| it.ram_slots.is_some(), (product, "MatMul"));
    }
}

#[test]
fn a_nan_is_located() {
    let rig = Rig::new(Case::DeepseekV32, Device::Cpu);
    let weigh = rig.node(1, is_weigh);
    rig.catches("with cpu", Fault::NotANumber(weigh), on_gpu, (weigh, "Weigh"));
}

#[test]
fn a_fault_in_the_head_is_located() {
    let rig = Rig::new(Case::Granite, Device::Cpu);
    let head = rig.program.nodes.iter().rposition(|node| matches!(node.op, Op::MatMul { .. })).unwrap();
    let row = rig.row("with cpu", move |it, options| {
        (on_gpu(options) && it.vocab == it.width(it.nodes[head.min(it.nodes.len() - 1)].out))
            .then_some(Fault::SixteenBits(head))
    });
    assert!(row.detail.contains("first at the head, op 3: MatMul of `"), "{row}");
}

#[test]
fn a_fault_that_hides_from_probes_still_fails() {
    let rig = Rig::new(Case::DeepseekV4Gguf, Device::Cpu);
    let (weigh, nodes) = (rig.node(0, is_weigh), rig.program.nodes.len());
    let row = rig.row("replay", move |program, options| {
        (program.nodes.len() == nodes && options.graphs.is_none()).then_some(Fault::ScaledTwice(weigh))
    });
    assert!(
        row.status == Status::Fail && row.location.is_none() && row.detail.contains("not located"),
        "{row}"
    );
}

#[test]
fn a_gpu_that_is_gone_since_planning_fails() {
    let rig = Rig::new(Case::DeepseekV4Gguf, Device::Cpu);
    for device in [Device::Cuda(63), Device::Vulkan(63)] {
        let error = rig.model.plan(&Options { device, ..Options::default() }).err().unwrap();
        let row = Row::stopped("any", &error.into()).unwrap();
        assert!(row.status == Status::Fail && row.detail.contains(&device.to_string()), "{row}");
    }
}

#[test]
#[ignore = "needs fetched files"]
fn fetched_granite_fails_recall_if_only_long_conversations_are_garbled() {
    let model =
        Model::open(concat!(env!("CARGO_MANIFEST_DIR"), "/target/fetched/granite-q4km.gguf")).unwrap();
    RULE.set(Some(Box::new(|_, _| Some(Fault::PagesAliased))));
    let (options, mut rows) = (Options::default().on_cpu(), Vec::new());
    let mut all = Verification::new(&model, &options, TOKENS, NonZeroUsize::new(340), &mut rows).unwrap();
    all.checks.clear();
    all.run().unwrap();
    assert!(rows[0].status == Status::Fail && rows[0].detail.starts_with("0 of 5 facts"), "{}", rows[0]);
}

#[test]
fn distances_have_their_textbook_values() {
    let (even, uneven) = ([7.0, 7.0], [0.0, 3f32.ln()]);
    assert!((divergence(&even, &uneven) - 0.5 * (4f64 / 3.0).ln()).abs() < 1e-7);
    assert!((divergence(&uneven, &even) - (0.25 * 0.5f64.ln() + 0.75 * 1.5f64.ln())).abs() < 1e-7);
    assert_eq!(largest_difference(&even, &uneven), 7.0);
}
