//! What programs hold.

use forebay_models::Overrides;
use forebay_program::{Input, Op, Program, Rounding, Unary};
use serde_json::json;

use crate::hollow::{Model, granite, granite_gguf, v4};

/// All that decides the arithmetic, less the tensors.
pub fn text(program: &Program) -> String {
    format!("{:?}", (&program.nodes, &program.values, &program.windows, &program.logs, angles(program)))
}

fn angles(program: &Program) -> Vec<(&[f32], usize)> {
    let inputs = program.inputs.iter();
    let angles = inputs.filter_map(|(_, input)| match input {
        Input::Angles { frequencies, lag } => Some((&frequencies[..], *lag)),
        _ => None,
    });
    angles.collect()
}

#[test]
fn granite_as_gguf_differs_only_in_pairing() {
    let expected = text(&granite().build().unwrap());
    assert!(expected.contains("Halves"));
    assert_eq!(text(&granite_gguf().build().unwrap()), expected.replace("Halves", "Adjacent"));
}

#[test]
fn fused_experts_have_their_gate_first() {
    let gguf =
        granite_gguf().without("blk.1.ffn_gate_exps").with("blk.1.ffn_gate_up_exps.weight", &[4, 12, 16]);
    for model in [granite(), gguf] {
        let program = model.build().unwrap();
        let experts = &program.banks[1].experts;
        let offsets = experts.iter().flat_map(|expert| [expert.gate.data.offset, expert.up.data.offset]);
        assert!(offsets.eq((0..8).map(|part| experts[0].gate.data.offset + part * 6 * 16 * 4)));
    }
}

#[test]
fn a_stored_head_wins_over_a_tied_one() {
    let head = |model: Model| model.build().unwrap().weights.pop().unwrap().name;
    assert_eq!(&*head(granite()), "model.embed_tokens.weight");
    assert_eq!(&*head(granite().with("lm_head.weight", &[11, 16])), "lm_head.weight");
    granite().set("tie_word_embeddings", json!(false)).refused(&["`lm_head.weight`"]);
}

#[test]
fn draft_layers_are_not_run() {
    let announced = granite_gguf().set("nextn_predict_layers", json!(1));
    assert_eq!(announced.build().unwrap().layers.len(), 2);
    assert_eq!(announced.clone().set("block_count", json!(3)).build().unwrap().layers.len(), 2);
    assert_eq!(announced.with("blk.1.nextn.eh_proj.weight", &[1]).build().unwrap().layers.len(), 1);
}

/// How many entries each selection chooses.
pub fn selections(model: &Model, index_topk: Option<usize>, context: Option<usize>) -> Vec<usize> {
    let program = model.build_with(Overrides { index_topk, context }).unwrap();
    assert_eq!(format!("{:?}", program.logs), format!("{:?}", model.build().unwrap().logs));
    let counts = program.nodes.iter().filter_map(|node| match node.op {
        Op::Select(select) => Some(select.count),
        _ => None,
    });
    counts.collect()
}

#[test]
fn a_selection_can_be_widened_until_it_is_needless() {
    let model = v4([4; 3]);
    assert_eq!(selections(&model, None, None), [9]);
    assert_eq!(selections(&model, Some(24), Some(100)), [24]);
    assert!(selections(&model, Some(25), Some(103)).is_empty());
    assert!(selections(&model, Some(usize::MAX), None).is_empty());
    let short = model.build_with(Overrides { index_topk: None, context: Some(100) });
    assert_eq!(short.unwrap().max_context, 100);

    let error = |model: Model, count| {
        model
            .build_with(Overrides { index_topk: Some(count), context: None })
            .map(drop)
            .unwrap_err()
            .to_string()
    };
    assert!(error(model, 0).contains("at least 1"));
    assert!(error(granite(), 64).contains("this granitemoe model has none"));
}

#[test]
fn pruned_layers_have_the_experts_that_they_hold() {
    let program = v4([4, 2, 3]).build().unwrap();
    assert_eq!(program.banks.iter().map(|bank| bank.experts.len()).collect::<Vec<_>>(), [4, 2, 3]);
    let names = program.banks[2].experts[1].matrices().map(|matrix| &matrix.name[..]);
    assert_eq!(
        names.map(|name| name.trim_start_matches("layers.2.ffn.experts.1.")),
        ["w1.weight", "w3.weight", "w2.weight"]
    );
}

#[test]
fn routers_hyper_connections_and_compressors_are_never_rounded() {
    let program = v4([4; 3]).build().unwrap();
    let mut counts = [0, 0];
    for node in &program.nodes {
        let Op::MatMul { weight, rounding, .. } = node.op else { continue };
        let name = &program.weights[weight.0].name;
        let precise =
            ["ffn.gate", "hc_", "compressor", "weights_proj"].iter().any(|part| name.contains(part));
        assert_eq!(rounding == Rounding::Never, precise, "{name}");
        counts[usize::from(precise)] += 1;
    }
    assert_eq!(counts, [26, 17]);
}

// Computed by transformers 5.27 for the configurations in the next test.
const NEAR: [f32; 4] = [1.0, 0.1, 0.01, 0.001];
const FAR: [f32; 4] = [1.0, 0.05, 0.0017187498, 4.6875e-05];
const YARN: [f32; 4] = [1.0, 0.1, 0.0062499996, 0.00025];
const MAGNITUDE: f32 = 1.1386294;

#[test]
fn frequencies_have_the_bits_of_transformers() {
    let program = v4([4; 3]).build().unwrap();
    let (near, far): (&[f32], &[f32]) = (&NEAR, &FAR);
    assert_eq!(angles(&program), [(near, 0), (far, 0), (far, 3), (far, 127)]);
    assert!(!text(&program).contains("Scale("), "V4 has no YaRN magnitude");

    let program = granite().set("rope_scaling", json!({"rope_type": "yarn", "factor": 4})).build().unwrap();
    assert_eq!(angles(&program), [(&YARN[..], 0)]);
    assert!(program.nodes.iter().any(|node| matches!(node.op, Op::Map(_, Unary::Scale(MAGNITUDE)))));

    let program = granite().set("rope_scaling", json!({"type": "linear", "factor": 2})).build().unwrap();
    assert_eq!(angles(&program), [(&NEAR.map(|frequency| frequency / 2.0)[..], 0)]);
}

#[test]
fn newer_spellings_give_the_same_program() {
    let newer = granite().set("rope_theta", json!(null));
    let newer = newer.set("rope_parameters", json!({"rope_type": "default", "rope_theta": 1e4}));
    assert_eq!(text(&newer.build().unwrap()), text(&granite().build().unwrap()));

    let mut newer = v4([4; 3]);
    for key in [
        "rope_theta",
        "compress_rope_theta",
        "rope_scaling",
        "qk_rope_head_dim",
        "compress_ratios",
        "num_hash_layers",
    ] {
        newer = newer.set(key, json!(null));
    }
    let rope = json!({
        "main": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
        "compress": {
            "rope_type": "yarn", "rope_theta": 16e4, "partial_rotary_factor": 0.5, "factor": 16,
            "original_max_position_embeddings": 65536, "attention_factor": 1.0,
        },
    });
    let kinds = json!(["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]);
    let newer = newer.set("rope_parameters", rope).set("layer_types", kinds);
    let newer = newer.set("mlp_layer_types", json!(["hash_moe", "moe", "moe"]));
    assert_eq!(text(&newer.build().unwrap()), text(&v4([4; 3]).build().unwrap()));
}
