//! Qwen3.8-Flash-Next, as its BF16 release. It has no GGUF names yet.

use forebay_format::Format::{Bf16, I64};
use serde_json::{Value, json};

use crate::layouts::{Layout, Model};
use crate::rng::Rng;
use crate::tensors::Tensors;
use crate::vocabulary::{SIZE as VOCAB, Vocabulary};

const LAYERS: [&str; 4] = ["linear_attention", "linear_attention", "linear_attention", "full_attention"];
const HIDDEN: usize = 96;
const STREAMS: usize = 4;
const WIDE: usize = STREAMS * HIDDEN;
const MIX_RANK: usize = 24;
const CONVOLUTION: usize = 4;
const KEY_HEADS: usize = 2;
const KEY_HEAD: usize = 16;
const VALUE_HEADS: usize = 6;
const VALUE_HEAD: usize = 24;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HEAD: usize = 64;
const INDEX_HEADS: usize = 8;
const INDEX_HEAD: usize = 32;
const EXPERTS: usize = 9;
const INNER: usize = 32;
const SHARED_INNER: usize = 48;

/// Counted from 0, where the config counts from 1.
const NGRAM_LAYER: usize = 1;
/// The sizes of the n-gram heads: the first primes from `ngram_vocab_size_base` on.
const PRIMES: [i64; 4] = [101, 103, 107, 109];
/// More than ten, so that their names sort wrongly as text.
const TABLE_PARTS: usize = 12;
/// The sum of the primes, rounded up to a multiple of `TABLE_MULTIPLE`.
const TABLE_ROWS: usize = 432;
const TABLE_MULTIPLE: usize = 48;
const NGRAM_WIDTH: usize = 64;

pub(crate) const END_OF_TEXT: &str = "<|endoftext|>";
pub(crate) const VOCABULARY: Vocabulary = Vocabulary {
    special: &[END_OF_TEXT, "<|im_start|>", "<|im_end|>"],
    plain: &["<think>", "</think>"],
    spare: 3,
    bos: None,
    eos: "<|im_end|>",
    template: Some(
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}\
         {% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\
         {% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}",
    ),
};

pub(crate) fn model(seed: u64) -> Model {
    let mut t = Tensors::new(seed);
    under(&mut t, "model.language_model.", |t| {
        t.floats(["embed_tokens.weight", ""], Bf16, &[VOCAB, HIDDEN], 0.0, 1.0);
        for (layer, kind) in LAYERS.into_iter().enumerate() {
            under(t, &format!("layers.{layer}."), |t| {
                if layer == NGRAM_LAYER {
                    under(t, "ple.", ngrams);
                }
                for block in ["attn", "mlp"] {
                    under(t, &format!("{block}_hyper_connection."), |t| {
                        mixer(t);
                        matrix(t, "block_inject_weight.weight", &[STREAMS, WIDE], 4.0);
                    });
                }
                match kind {
                    "full_attention" => under(t, "self_attn.", attention),
                    _ => under(t, "linear_attn.", delta_net),
                }
                under(t, "mlp.", experts);
            });
        }
        under(t, "hyper_connection_mixer.", mixer);
    });
    matrix(&mut t, "lm_head.weight", &[VOCAB, HIDDEN], 3.0);
    matrix(&mut t, "model.visual.blocks.0.attn.proj.weight", &[8, 8], 1.0);
    matrix(&mut t, "mtp.layers.0.mlp.gate.weight", &[EXPERTS, HIDDEN], 1.0);
    Model {
        layout: Layout::Safetensors { shards: 1 },
        config: config(),
        architecture: "qwen4exp",
        gguf_keys: Value::Null,
        vocabulary: &VOCABULARY,
        tensors: t.list,
    }
}

fn under(t: &mut Tensors, prefix: &str, declare: impl FnOnce(&mut Tensors)) {
    t.under([prefix, ""], declare);
}

fn matrix(t: &mut Tensors, name: &str, shape: &[usize], gain: f32) {
    t.matrix([name, ""], Bf16, shape, gain);
}

/// A norm that multiplies by 1 plus its weight.
fn norm(t: &mut Tensors, name: &str, width: usize) {
    t.floats([name, ""], Bf16, &[width], 0.0, 0.3);
}

fn mixer(t: &mut Tensors) {
    norm(t, "hc_norm.weight", WIDE);
    matrix(t, "input_mix_weight_down.weight", &[MIX_RANK, WIDE], 4.0);
    matrix(t, "input_mix_weight_up.weight", &[WIDE, MIX_RANK], 2.0);
}

fn delta_net(t: &mut Tensors) {
    let values = VALUE_HEADS * VALUE_HEAD;
    let channels = 2 * KEY_HEADS * KEY_HEAD + values;
    matrix(t, "in_proj_qkv.weight", &[channels, HIDDEN], 2.0);
    matrix(t, "in_proj_z.weight", &[values, HIDDEN], 2.0);
    matrix(t, "in_proj_a.weight", &[VALUE_HEADS, HIDDEN], 2.0);
    matrix(t, "in_proj_b.weight", &[VALUE_HEADS, HIDDEN], 2.0);
    matrix(t, "conv1d.weight", &[channels, 1, CONVOLUTION], 1.0);
    // Slow decay, so that the state outlasts many tokens.
    t.floats(["A_log", ""], Bf16, &[VALUE_HEADS], -2.0, 1.0);
    t.floats(["dt_bias", ""], Bf16, &[VALUE_HEADS], -1.0, 0.5);
    t.norm(["norm.weight", ""], Bf16, VALUE_HEAD);
    matrix(t, "out_proj.weight", &[HIDDEN, values], 0.7);
}

fn attention(t: &mut Tensors) {
    matrix(t, "q_proj.weight", &[HEADS * 2 * HEAD, HIDDEN], 2.0);
    matrix(t, "k_proj.weight", &[KV_HEADS * HEAD, HIDDEN], 2.0);
    matrix(t, "v_proj.weight", &[KV_HEADS * HEAD, HIDDEN], 2.0);
    matrix(t, "o_proj.weight", &[HIDDEN, HEADS * HEAD], 2.0);
    norm(t, "q_norm.weight", HEAD);
    norm(t, "k_norm.weight", HEAD);
    matrix(t, "indexer.index_qk_proj.weight", &[(INDEX_HEADS + 1) * INDEX_HEAD, HIDDEN], 2.0);
    norm(t, "indexer.q_layernorm.weight", INDEX_HEAD);
    norm(t, "indexer.k_layernorm.weight", INDEX_HEAD);
}

fn experts(t: &mut Tensors) {
    matrix(t, "gate.weight", &[EXPERTS, HIDDEN], 2.0);
    matrix(t, "experts.gate_up_proj", &[EXPERTS, 2 * INNER, HIDDEN], 2.0);
    matrix(t, "experts.down_proj", &[EXPERTS, HIDDEN, INNER], 0.7);
    matrix(t, "shared_expert.gate_proj.weight", &[SHARED_INNER, HIDDEN], 2.0);
    matrix(t, "shared_expert.up_proj.weight", &[SHARED_INNER, HIDDEN], 2.0);
    matrix(t, "shared_expert.down_proj.weight", &[HIDDEN, SHARED_INNER], 0.7);
    matrix(t, "shared_expert_gate.weight", &[1, HIDDEN], 2.0);
}

fn ngrams(t: &mut Tensors) {
    under(t, "ple_embedding.", |t| {
        // The model defines these odd numbers by SplitMix64 from its default seed, 1234.
        let mut rng = Rng(1234);
        rng.next();
        let multipliers =
            [(); 3].map(|()| 2 * (rng.next() % (i64::MAX as u64 / VOCAB as u64 / 2)) as i64 + 1);
        let offsets = [0, 1, 2, 3].map(|head| PRIMES[..head].iter().sum());
        t.integers(["layer_multipliers", ""], I64, &[multipliers.len()], &multipliers);
        t.integers(["ngram_heads_vocab_sizes", ""], I64, &[PRIMES.len()], &PRIMES);
        t.integers(["ngram_heads_offsets", ""], I64, &[PRIMES.len()], &offsets);
        for part in 0..TABLE_PARTS {
            let shape = [TABLE_ROWS / TABLE_PARTS, NGRAM_WIDTH / PRIMES.len()];
            t.floats([&format!("ngram_embedding.shard_{part}.weight"), ""], Bf16, &shape, 0.0, 1.0);
        }
    });
    matrix(t, "key_proj.weight", &[WIDE, NGRAM_WIDTH], 1.0);
    matrix(t, "value_proj.weight", &[HIDDEN, NGRAM_WIDTH], 1.0);
    matrix(t, "conv1d.weight", &[WIDE, 1, CONVOLUTION], 0.7);
    for name in ["norm_key.weight", "norm_query.weight", "norm_conv.weight"] {
        norm(t, name, WIDE);
    }
}

fn config() -> Value {
    let text = json!({
        "model_type": "qwen4_exp_text",
        "dtype": "bfloat16",
        "vocab_size": VOCAB,
        "bos_token_id": VOCABULARY.id(END_OF_TEXT),
        "eos_token_id": VOCABULARY.id(END_OF_TEXT),
        "tie_word_embeddings": false,
        "max_position_embeddings": 65536,
        "num_hidden_layers": LAYERS.len(),
        "layer_types": LAYERS,
        "full_attention_interval": 4,
        "mtp_num_hidden_layers": 1,
        "hidden_size": HIDDEN,
        "rms_norm_eps": 1e-3,
        "hc_count": STREAMS,
        "hc_lowrank": MIX_RANK,
        "linear_conv_kernel_dim": CONVOLUTION,
        "linear_num_key_heads": KEY_HEADS,
        "linear_key_head_dim": KEY_HEAD,
        "linear_num_value_heads": VALUE_HEADS,
        "linear_value_head_dim": VALUE_HEAD,
        "output_gate_type": "sigmoid",
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "attention_bias": false,
        "head_dim": HEAD,
        "partial_rotary_factor": 0.25,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 5000.0,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": true,
            "mrope_section": [3, 3, 2],
        },
        "indexer_n_heads": INDEX_HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": INDEX_HEAD,
        "indexer_compress_ratio": 4,
        "indexer_budget": 40,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": INNER,
        "shared_expert_intermediate_size": SHARED_INNER,
        "hidden_act": "silu",
        "ple_layer_ids": [NGRAM_LAYER + 1],
        "ple_embed_dim": NGRAM_WIDTH,
        "ple_conv_kernel_size": CONVOLUTION,
        "ngram_size": 3,
        "heads_per_ngram": PRIMES.len() / 2,
        "ngram_vocab_size_base": 100,
        "make_ngram_vocab_size_divisible_by": TABLE_MULTIPLE,
        "split_ngram_parts": TABLE_PARTS,
    });
    json!({
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "model_type": "qwen4_exp",
        "tie_word_embeddings": false,
        "text_config": text,
    })
}
