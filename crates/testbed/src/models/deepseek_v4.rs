//! DeepSeek V4, as a pruned release: an odd number of experts, and hash rows that name one twice.

use forebay_format::Format::{self, Bf16, F32, Fp4, Fp8, I32, I64, Mxfp4, Q8_0};
use forebay_format::Scale;
use serde_json::{Value, json};

use crate::layouts::{Layout, Model};
use crate::tensors::Tensors;
use crate::vocabulary::{SIZE as VOCAB, Vocabulary};

const LAYERS: usize = 4;
/// As published, the list goes on past the last layer.
const RATIOS: [usize; LAYERS + 1] = [0, 4, 128, 4, 0];
const HASH_LAYERS: usize = 2;
/// A whole FP8 block and a short one.
const HIDDEN: usize = 160;
const STREAMS: usize = 4;
const HEADS: usize = 4;
const HEAD: usize = 96;
const QUERY_RANK: usize = 64;
const GROUPS: usize = 2;
const OUTPUT_RANK: usize = 128;
const INDEX_HEADS: usize = 14;
const INDEX_HEAD: usize = 64;
const EXPERTS: usize = 11;
const USED: usize = 3;
const INNER: usize = 96;

const BEGIN: &str = "<｜begin▁of▁sentence｜>";
const END: &str = "<｜end▁of▁sentence｜>";
const VOCABULARY: Vocabulary = Vocabulary {
    special: &[BEGIN, END],
    plain: &["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"],
    spare: 0,
    bos: Some(BEGIN),
    eos: END,
    template: None,
};

/// The formats that depend on the layout.
#[derive(Clone, Copy)]
struct Formats {
    norm: Format,
    dense: Format,
}

pub(crate) fn model(layout: Layout, seed: u64) -> Model {
    let formats =
        layout.pick(Formats { norm: Bf16, dense: Fp8(Scale::E8m0) }, Formats { norm: F32, dense: Q8_0 });
    let mut t = Tensors::new(seed);
    t.floats(["embed.weight", "token_embd.weight"], Bf16, &[VOCAB, HIDDEN], 0.0, 1.0);
    for (layer, &ratio) in RATIOS[..LAYERS].iter().enumerate() {
        t.under([&format!("layers.{layer}."), &format!("blk.{layer}.")], |t| {
            for block in ["attn", "ffn"] {
                t.under([&format!("hc_{block}_"); 2].map(String::as_str), |t| {
                    hyper_connection(t, (2 + STREAMS) * STREAMS, 3);
                });
                t.norm([&format!("{block}_norm.weight"); 2].map(String::as_str), formats.norm, HIDDEN);
            }
            t.under(["attn.", ""], |t| attention(t, formats, ratio));
            t.under(["ffn.", ""], |t| experts(t, layout, formats, layer < HASH_LAYERS));
        });
    }
    t.under(["hc_head_", "output_hc_"], |t| hyper_connection(t, STREAMS, 1));
    t.norm(["norm.weight", "output_norm.weight"], formats.norm, HIDDEN);
    t.matrix(["head.weight", "output.weight"], Bf16, &[VOCAB, HIDDEN], 1.5);
    if let Layout::Safetensors { .. } = layout {
        t.matrix(["mtp.0.ffn.experts.0.w1.weight", ""], Fp4, &[INNER, HIDDEN], 1.0);
    }
    let config = config();
    let gguf_keys = gguf_keys(&config);
    Model { layout, config, architecture: "deepseek4", gguf_keys, vocabulary: &VOCABULARY, tensors: t.list }
}

fn hyper_connection(t: &mut Tensors, outputs: usize, scales: usize) {
    t.matrix(["fn", "fn.weight"], F32, &[outputs, STREAMS * HIDDEN], 1.0);
    t.floats(["base", "base.weight"], F32, &[outputs], 0.0, 1.0);
    t.floats(["scale", "scale.weight"], F32, &[scales], 0.8, 0.2);
}

fn attention(t: &mut Tensors, Formats { norm, dense }: Formats, ratio: usize) {
    t.matrix(["wq_a.weight", "attn_q_a.weight"], dense, &[QUERY_RANK, HIDDEN], 1.0);
    t.norm(["q_norm.weight", "attn_q_a_norm.weight"], norm, QUERY_RANK);
    t.matrix(["wq_b.weight", "attn_q_b.weight"], dense, &[HEADS * HEAD, QUERY_RANK], 1.0);
    t.matrix(["wkv.weight", "attn_kv.weight"], dense, &[HEAD, HIDDEN], 1.0);
    t.norm(["kv_norm.weight", "attn_kv_a_norm.weight"], norm, HEAD);
    t.floats(["attn_sink", "attn_sinks.weight"], F32, &[HEADS], 2.0, 1.0);
    t.matrix(
        ["wo_a.weight", "attn_output_a.weight"],
        dense,
        &[GROUPS * OUTPUT_RANK, HEADS * HEAD / GROUPS],
        1.0,
    );
    t.matrix(["wo_b.weight", "attn_output_b.weight"], dense, &[HIDDEN, GROUPS * OUTPUT_RANK], 1.5);
    if ratio > 0 {
        t.under(["compressor.", "attn_compressor_"], |t| compressor(t, norm, ratio, HEAD));
    }
    if ratio == 4 {
        t.under(["indexer.", "indexer"], |t| {
            t.under(["compressor.", "_compressor_"], |t| compressor(t, norm, ratio, INDEX_HEAD));
            t.matrix(
                ["wq_b.weight", ".attn_q_b.weight"],
                dense,
                &[INDEX_HEADS * INDEX_HEAD, QUERY_RANK],
                1.0,
            );
            t.matrix(["weights_proj.weight", ".proj.weight"], Bf16, &[INDEX_HEADS, HIDDEN], 1.0);
        });
    }
}

fn compressor(t: &mut Tensors, norm: Format, ratio: usize, width: usize) {
    let projected = if ratio == 4 { 2 * width } else { width };
    t.matrix(["wkv.weight", "kv.weight"], Bf16, &[projected, HIDDEN], 1.0);
    t.matrix(["wgate.weight", "gate.weight"], Bf16, &[projected, HIDDEN], 1.0);
    t.floats(["ape", "ape.weight"], F32, &[ratio, projected], 0.0, 1.0);
    t.norm(["norm.weight", "norm.weight"], norm, width);
}

fn experts(t: &mut Tensors, layout: Layout, formats: Formats, hashed: bool) {
    t.matrix(["gate.weight", "ffn_gate_inp.weight"], Bf16, &[EXPERTS, HIDDEN], 1.0);
    if hashed {
        let table: Vec<_> = (0..VOCAB * USED).map(|_| t.rng.below(EXPERTS) as i64).collect();
        t.integers(
            ["gate.tid2eid", "ffn_gate_tid2eid.weight"],
            layout.pick(I64, I32),
            &[VOCAB, USED],
            &table,
        );
    } else {
        // Like the real one, it would not survive rounding to BF16.
        t.floats(["gate.bias", "exp_probs_b.bias"], F32, &[EXPERTS], 9.0, 0.1);
    }
    for (name, role, [rows, cols], gain) in [
        ("w1", "gate", [INNER, HIDDEN], 1.2),
        ("w2", "down", [HIDDEN, INNER], 0.4),
        ("w3", "up", [INNER, HIDDEN], 1.2),
    ] {
        let shared = [&format!("shared_experts.{name}.weight"), &format!("ffn_{role}_shexp.weight")];
        t.matrix(shared.map(String::as_str), formats.dense, &[rows, cols], gain);
        if let Layout::Gguf { .. } = layout {
            let stacked = [&format!("experts.*.{name}.weight"), &format!("ffn_{role}_exps.weight")];
            t.matrix(stacked.map(String::as_str), Mxfp4, &[EXPERTS, rows, cols], gain);
        } else {
            for expert in 0..EXPERTS {
                t.matrix([&format!("experts.{expert}.{name}.weight"), ""], Fp4, &[rows, cols], gain);
            }
        }
    }
}

fn config() -> Value {
    json!({
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "torch_dtype": "bfloat16",
        "expert_dtype": "fp4",
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "scale_fmt": "ue8m0",
            "weight_block_size": [128, 128],
            "activation_scheme": "dynamic",
        },
        "vocab_size": VOCAB,
        "bos_token_id": VOCABULARY.id(BEGIN),
        "eos_token_id": VOCABULARY.id(END),
        "tie_word_embeddings": false,
        "max_position_embeddings": 65536,
        "num_hidden_layers": LAYERS,
        "num_nextn_predict_layers": 1,
        "hidden_size": HIDDEN,
        "rms_norm_eps": 1e-3,
        "hc_mult": STREAMS,
        "hc_eps": 2e-3,
        "hc_sinkhorn_iters": 3,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 1,
        "attention_bias": false,
        "head_dim": HEAD,
        "q_lora_rank": QUERY_RANK,
        "o_groups": GROUPS,
        "o_lora_rank": OUTPUT_RANK,
        "sliding_window": 24,
        "qk_rope_head_dim": 32,
        "rope_theta": 5000.0,
        "compress_rope_theta": 40000.0,
        "rope_scaling": {
            "type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 2048,
            "beta_fast": 24.0,
            "beta_slow": 2.0,
        },
        "compress_ratios": RATIOS,
        "index_n_heads": INDEX_HEADS,
        "index_head_dim": INDEX_HEAD,
        "index_topk": 10,
        "num_hash_layers": HASH_LAYERS,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": USED,
        "moe_intermediate_size": INNER,
        "hidden_act": "silu",
        "swiglu_limit": 2.5,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "norm_topk_prob": true,
        "routed_scaling_factor": 1.25,
    })
}

fn gguf_keys(config: &Value) -> Value {
    const SQRT_SOFTPLUS: u32 = 4;
    let (yarn, limits) = (&config["rope_scaling"], [&config["swiglu_limit"]; LAYERS]);
    json!({
        "context_length": config["max_position_embeddings"],
        "block_count": LAYERS,
        "embedding_length": HIDDEN,
        "embedding_length_out": STREAMS * HIDDEN,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "hyper_connection.count": STREAMS,
        "hyper_connection.epsilon": config["hc_eps"],
        "hyper_connection.sinkhorn_iterations": config["hc_sinkhorn_iters"],
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.q_lora_rank": QUERY_RANK,
        "attention.output_group_count": GROUPS,
        "attention.output_lora_rank": OUTPUT_RANK,
        "attention.sliding_window": config["sliding_window"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "rope.freq_base": config["rope_theta"],
        "attention.compress_rope_freq_base": config["compress_rope_theta"],
        "rope.scaling.type": yarn["type"],
        "rope.scaling.factor": yarn["factor"],
        "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
        "rope.scaling.yarn_beta_fast": yarn["beta_fast"],
        "rope.scaling.yarn_beta_slow": yarn["beta_slow"],
        "attention.compress_ratios": RATIOS,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_HEAD,
        "attention.indexer.top_k": config["index_topk"],
        "hash_layer_count": HASH_LAYERS,
        "expert_count": EXPERTS,
        "expert_shared_count": config["n_shared_experts"],
        "expert_used_count": USED,
        "expert_feed_forward_length": INNER,
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
        "expert_gating_func": SQRT_SOFTPLUS,
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_weights_scale": config["routed_scaling_factor"],
    })
}
