//! The ways in which GGUF files of one model differ, and the metadata that some of them lack.

use forebay_program::{Input, Integers, Op, Program};
use serde_json::json;

use crate::hollow::{Model, granite_gguf};
use crate::programs::{selections, text};

/// One dense and one routed layer, as the first converters wrote V2-Lite.
fn lite(experts: usize, used: usize) -> Model {
    let config = json!({
        "general.architecture": "deepseek2", "context_length": 4096, "embedding_length": 8, "block_count": 2,
        "leading_dense_block_count": 1, "feed_forward_length": 9, "attention.head_count": 2,
        "attention.head_count_kv": 2, "attention.key_length": 7, "attention.value_length": 5,
        "attention.kv_lora_rank": 6, "rope.dimension_count": 4, "rope.freq_base": 1e4,
        "rope.scaling.type": "yarn", "rope.scaling.factor": 40.0, "rope.scaling.yarn_log_multiplier": 0.0707,
        "expert_count": experts, "expert_used_count": used, "expert_feed_forward_length": 2,
    });
    let mut model = Model { config, tensors: Vec::new() };
    model.add("", &[("token_embd.weight", &[11, 8]), ("output_norm.weight", &[8])]);
    for layer in ["blk.0.", "blk.1."] {
        model.add(
            layer,
            &[("attn_norm.weight", &[8]), ("ffn_norm.weight", &[8]), ("attn_q.weight", &[14, 8])],
        );
        model.add(layer, &[("attn_kv_a_mqa.weight", &[10, 8]), ("attn_kv_a_norm.weight", &[6])]);
        model.add(layer, &[("attn_kv_b.weight", &[16, 6]), ("attn_output.weight", &[8, 10])]);
    }
    model.add("blk.0.ffn_", &[("gate.weight", &[9, 8]), ("up.weight", &[9, 8]), ("down.weight", &[8, 9])]);
    model.add("blk.1.ffn_", &[("gate_inp.weight", &[experts, 8]), ("down_exps.weight", &[experts, 8, 2])]);
    model.with("blk.1.ffn_gate_up_exps.weight", &[experts, 4, 8])
}

fn v3(experts: usize, used: usize) -> Model {
    lite(experts, used).set("expert_gating_func", json!(2)).with("blk.1.exp_probs_b.bias", &[experts])
}

/// The groups, those kept, and the scores by which one is judged.
fn groups(model: Model) -> Option<[usize; 3]> {
    model.build().unwrap().nodes.iter().find_map(|node| match node.op {
        Op::BestGroups(_, groups) => Some([groups.count, groups.kept, groups.judged_by]),
        _ => None,
    })
}

#[test]
fn both_latent_layouts_give_the_same_widths_and_scale() {
    let old = lite(4, 2).build().unwrap();
    let mut new = lite(4, 2).set("attention.key_length", json!(10)).set("attention.value_length", json!(6));
    new = new.set("attention.key_length_mla", json!(7)).set("attention.value_length_mla", json!(5));
    for layer in ["blk.0.attn_", "blk.1.attn_"] {
        new = new.without(&format!("{layer}kv_b"));
        new.add(layer, &[("k_b.weight", &[2, 6, 3]), ("v_b.weight", &[2, 5, 6])]);
    }
    let new = new.build().unwrap();
    assert_eq!(format!("{:?}", old.values), format!("{:?}", new.values));
    for program in [old, new] {
        assert_eq!(program.architecture, "deepseek_v2");
        let scale = program.nodes.iter().find_map(|node| match &node.op {
            Op::Attend(attend) => Some(attend.scale),
            _ => None,
        });
        assert!((scale.unwrap() * 7f32.sqrt() - 1.590).abs() < 1e-3, "{scale:?}");
    }
}

#[test]
fn lost_groups_are_restored_or_refused() {
    assert_eq!(groups(lite(64, 6)), None);
    assert_eq!(groups(lite(160, 6).set("expert_weights_scale", json!(16.0))), Some([8, 3, 1]));
    assert_eq!(groups(v3(256, 8)), Some([8, 4, 2]));
    v3(16, 4).refused(&["`deepseek2.expert_group_count`", "convert the model again"]);
    lite(80, 6).set("expert_weights_scale", json!(16.0)).refused(&["`deepseek2.expert_group_count`"]);

    let stated = |model: Model, count, kept| {
        model.set("expert_group_count", json!(count)).set("expert_group_used_count", json!(kept))
    };
    assert_eq!(groups(stated(v3(256, 8), 1, 1)), None);
    assert_eq!(groups(stated(lite(16, 4), 4, 2)), Some([4, 2, 1]));
    stated(v3(16, 4), 3, 2).refused(&["`deepseek2.expert_group_count`", "a divisor of the 16"]);
    stated(v3(16, 5), 4, 1).refused(&["`deepseek2.expert_group_used_count`", "2 to 4"]);
}

#[test]
fn relatives_of_deepseek_are_refused() {
    v3(64, 6).unset("expert_gating_func").refused(&["exp_probs_b", "`deepseek2.expert_gating_func`"]);
    lite(4, 2).with("blk.1.ffn_gate_shexp.weight", &[2, 8]).refused(&["`deepseek2.expert_shared_count`"]);
    lite(4, 2).with("blk.0.indexer.attn_k.weight", &[4, 8]).refused(&["indexer.attn_k", "V3.2"]);
    lite(4, 2).set("attention.temperature_scale", json!(0.1)).refused(&["temperature_scale", "variant"]);
    lite(4, 2).set("attention.key_length", json!(4)).refused(&["`deepseek2.attention.key_length`"]);
}

const MULTIPLIERS: [u64; 2] = [(1 << 44) + 1, (1 << 45) - 1];

/// A DeltaNet layer with n-grams, and an attention layer.
fn qwen() -> Model {
    let config = json!({
        "general.architecture": "qwen4exp", "context_length": 4096, "embedding_length": 4, "block_count": 2,
        "attention.recurrent_layers": [true, false], "attention.compress_ratios": [0, 4],
        "attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 6,
        "attention.indexer.head_count": 3, "attention.indexer.key_length": 4, "attention.indexer.top_k": 32,
        "rope.dimension_count": 2, "rope.freq_base": 1e7, "hyper_connection.count": 2,
        "hyper_connection.low_rank": 3, "expert_count": 3, "expert_used_count": 2,
        "expert_feed_forward_length": 5, "expert_shared_feed_forward_length": 5, "ssm.conv_kernel": 4,
        "ssm.state_size": 2, "ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.inner_size": 12,
        "ple.layers": [0], "ple.ngram_size": 2, "ple.heads_per_ngram": 2, "ple.conv_kernel": 4,
        "ple.eos_token_id": 1, "ple.layer_multipliers": MULTIPLIERS, "ple.head_offsets": [0, 7],
        "ple.head_vocab_sizes": [7, 5],
    });
    let mut model = Model { config, tensors: Vec::new() };
    let mut add = |prefix: &str, tensors: &[(&str, &[usize])]| {
        for (name, shape) in tensors {
            model.add(prefix, &[(&format!("{name}.weight"), shape)]);
        }
    };
    add("", &[("token_embd", &[11, 4]), ("per_layer_token_embd", &[12, 3])]);
    let mixer: &[(&str, &[usize])] =
        &[("norm", &[8]), ("down", &[3, 8]), ("up", &[8, 3]), ("inject", &[2, 8])];
    add("output_hc_", &mixer[..3]);
    for layer in 0..2 {
        add(&format!("blk.{layer}.hc_attn_"), mixer);
        add(&format!("blk.{layer}.hc_ffn_"), mixer);
        let ffn = format!("blk.{layer}.ffn_");
        add(&ffn, &[("gate_inp", &[3, 4]), ("gate_up_exps", &[3, 10, 4]), ("down_exps", &[3, 4, 5])]);
        add(
            &ffn,
            &[
                ("gate_inp_shexp", &[4]),
                ("gate_shexp", &[5, 4]),
                ("up_shexp", &[5, 4]),
                ("down_shexp", &[4, 5]),
            ],
        );
    }
    add("blk.0.ple_", &[("key", &[8, 6]), ("value", &[4, 6]), ("conv1d", &[8, 4])]);
    add("blk.0.ple_norm_", &[("key", &[8]), ("query", &[8]), ("conv", &[8])]);
    add("blk.0.", &[("attn_qkv", &[20, 4]), ("attn_gate", &[12, 4]), ("ssm_conv1d", &[20, 4])]);
    add("blk.0.ssm_", &[("beta", &[4, 4]), ("alpha", &[4, 4]), ("norm", &[3]), ("out", &[4, 12])]);
    add("blk.1.attn_", &[("q", &[24, 4]), ("k", &[6, 4]), ("v", &[6, 4]), ("output", &[4, 12])]);
    add("blk.1.attn_", &[("q_norm", &[6]), ("k_norm", &[6])]);
    add("blk.1.indexer.", &[("q_proj", &[12, 4]), ("k_proj", &[4, 4]), ("q_norm", &[4]), ("k_norm", &[4])]);
    model.add("blk.0.ssm_", &[("a", &[4]), ("dt.bias", &[4])]);
    model
}

#[test]
fn merged_tensors_are_cut_in_order() {
    for (model, prefix, parts, whole) in [
        (qwen(), "blk.0.hc_attn_", &["down", "inject"][..], "down_inject"),
        (qwen(), "blk.1.hc_ffn_", &["down", "inject"], "down_inject"),
        (qwen(), "blk.0.attn_", &["qkv", "gate"], "qkv_gate"),
        (qwen(), "blk.0.ssm_", &["beta", "alpha"], "beta_alpha"),
        (qwen(), "blk.1.attn_", &["q", "k", "v"], "qkv"),
        (granite_gguf(), "blk.1.attn_", &["q", "k", "v"], "qkv"),
    ] {
        let apart = model.build().unwrap();
        let names: Vec<_> = parts.iter().map(|part| format!("{prefix}{part}.weight")).collect();
        // The weights that the merged tensor replaces, in the order of its rows.
        let ids = |name: &str| {
            (0..apart.weights.len()).filter(|&id| *apart.weights[id].name == *name).collect::<Vec<_>>()
        };
        let ids: Vec<_> = names.iter().map(String::as_str).flat_map(ids).collect();
        let shape = [ids.iter().map(|&id| apart.weights[id].rows).sum(), apart.weights[ids[0]].cols];
        let model = names.iter().fold(model, |model, name| model.without(name));
        let merged = model.with(&format!("{prefix}{whole}.weight"), &shape).build().unwrap();
        assert_eq!(text(&merged), text(&apart));
        for pair in ids.windows(2) {
            let [first, second] = [0, 1].map(|index| merged.weights[pair[index]].data);
            assert_eq!(first.offset + first.len as u64, second.offset, "{whole}");
        }
    }
}

#[test]
fn lost_block_sizes_are_restored() {
    let expected = text(&qwen().build().unwrap());
    for model in
        [qwen().set("attention.compress_ratios", json!([0, 0])), qwen().unset("attention.compress_ratios")]
    {
        assert_eq!(text(&model.build().unwrap()), expected);
    }
    assert_eq!(selections(&qwen().set("attention.compress_ratios", json!([0, 2])), None, None), [16]);
    assert_eq!(selections(&qwen(), Some(33), None), [9]);
    qwen().unset("ple.layers").refused(&["`blk.0.ple_key.weight`", "`qwen4exp.ple.layers`"]);
    qwen().set("ple.head_offsets", json!([0])).refused(&["`qwen4exp.ple.head_offsets`", "2 integers"]);
    qwen().set("ple.head_offsets", json!([0.5, 7.0])).refused(&["qwen4exp.ple.head_offsets", "0.5"]);
}

#[test]
fn hash_constants_are_found_in_the_header() {
    let Program { inputs, .. } = qwen().build().unwrap();
    let Some((_, Input::Ngrams(_, hash))) = inputs.get(1) else { panic!("no n-grams") };
    for (integers, want) in [(&hash.multipliers, MULTIPLIERS), (&hash.sizes, [7, 5]), (&hash.offsets, [0, 7])]
    {
        assert!(matches!(integers, Integers::Known(_, got) if *got == want.map(|value: u64| value as i64)));
    }
}

#[test]
fn v4_has_its_own_yarn_unless_a_file_says_otherwise() {
    let config = json!({
        "general.architecture": "deepseek4", "context_length": 1048576, "embedding_length": 4, "block_count": 1,
        "attention.head_count": 1, "attention.key_length": 8, "attention.q_lora_rank": 4,
        "attention.output_group_count": 1, "attention.output_lora_rank": 4, "attention.sliding_window": 4,
        "attention.indexer.head_count": 1, "attention.indexer.key_length": 8, "attention.indexer.top_k": 4,
        "attention.compress_ratios": [128], "attention.compress_rope_freq_base": 16e4, "rope.freq_base": 1e4,
        "rope.dimension_count": 8, "hyper_connection.count": 1, "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6, "hash_layer_count": 0, "expert_count": 1, "expert_used_count": 1,
        "expert_feed_forward_length": 4, "expert_weights_scale": 1.5, "swiglu_clamp_exp": [10.0],
    });
    let mut bare = Model { config, tensors: Vec::new() }.with("blk.0.exp_probs_b.bias", &[1]);
    for (prefix, names, shape) in [
        ("", "token_embd output", &[11, 4][..]),
        ("", "output_norm output_hc_fn blk.0.attn_norm blk.0.attn_q_a_norm blk.0.ffn_norm", &[4]),
        ("", "output_hc_base output_hc_scale blk.0.attn_sinks", &[1]),
        ("blk.0.hc_", "attn_fn ffn_fn", &[3, 4]),
        ("blk.0.hc_", "attn_base attn_scale ffn_base ffn_scale", &[3]),
        ("blk.0.attn_", "q_a output_b", &[4, 4]),
        ("blk.0.attn_", "q_b kv compressor_kv compressor_gate", &[8, 4]),
        ("blk.0.attn_", "kv_a_norm compressor_norm", &[8]),
        ("blk.0.attn_", "output_a", &[4, 8]),
        ("blk.0.attn_", "compressor_ape", &[128, 8]),
        ("blk.0.ffn_", "gate_inp", &[1, 4]),
        ("blk.0.ffn_", "gate_exps up_exps down_exps gate_shexp up_shexp down_shexp", &[4, 4]),
    ] {
        names.split(' ').for_each(|name| bare.add(prefix, &[(&format!("{name}.weight"), shape)]));
    }
    let stated = bare.clone().set("rope.scaling.type", json!("yarn")).set("rope.scaling.factor", json!(16.0));
    let stated = text(&stated.set("rope.scaling.original_context_length", json!(65536)).build().unwrap());
    assert_eq!(text(&bare.build().unwrap()), stated);
    assert_ne!(text(&bare.set("rope.scaling.type", json!("none")).build().unwrap()), stated);
}
