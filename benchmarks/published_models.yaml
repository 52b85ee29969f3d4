# The sizes of published checkpoints, as keys of their config.json, for plan_configs.py.
# A key that is left out has its class's default, or does not change the memory. All are bfloat16.

allenai/Olmo-3-7B-Instruct:
  model_type: olmo3
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  vocab_size: 100278
  max_position_embeddings: 65536
  sliding_window: 4096

ByteDance/Ouro-1.4B-Thinking:
  model_type: ouro
  hidden_size: 2048
  intermediate_size: 5632
  num_hidden_layers: 24
  num_attention_heads: 16
  num_key_value_heads: 16
  vocab_size: 49152
  max_position_embeddings: 65536
  total_ut_steps: 4

deepseek-ai/deepseek-math-7b-instruct:
  model_type: llama
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 30
  num_attention_heads: 32
  num_key_value_heads: 32
  vocab_size: 102400
  max_position_embeddings: 4096

Dream-org/Dream-v0-Instruct-7B: &dream
  model_type: Dream
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  vocab_size: 152064
  max_position_embeddings: 131072
  mask_token_id: 151666

# What the recipe diffusion_code_sft saves: Dream with a rank head.
runs/diffusion_code_sft/model: {<<: *dream, rank_margin: 0.5}

google/gemma-3-4b-it:
  model_type: gemma3
  text_config:
    hidden_size: 2560
    intermediate_size: 10240
    num_hidden_layers: 34
    num_attention_heads: 8
    num_key_value_heads: 4
    head_dim: 256
    vocab_size: 262208
    max_position_embeddings: 131072
    sliding_window: 1024
  vision_config:
    hidden_size: 1152
    intermediate_size: 4304
    num_hidden_layers: 27
    num_attention_heads: 16
    image_size: 896
    patch_size: 14
    vision_use_head: false

google/gemma-4-E2B-it:
  model_type: gemma4
  text_config:
    hidden_size: 1536
    intermediate_size: 6144
    num_hidden_layers: 35
    num_attention_heads: 8
    num_key_value_heads: 1
    head_dim: 256
    global_head_dim: 512
    vocab_size: 262144
    max_position_embeddings: 131072
    sliding_window: 512
    hidden_size_per_layer_input: 256
    num_kv_shared_layers: 20
    use_double_wide_mlp: true
    final_logit_softcapping: 30.0
    layer_types: [
      &s sliding_attention, *s, *s, *s, &f full_attention,
      *s, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f,
      *s, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f]
  vision_config:
    hidden_size: 768
    intermediate_size: 3072
    num_hidden_layers: 16
    num_attention_heads: 12
    use_clipped_linears: true
  audio_config: {hidden_size: 1024, num_hidden_layers: 12, num_attention_heads: 8}

GSAI-ML/LLaDA-8B-Instruct:
  model_type: llada
  d_model: 4096
  mlp_hidden_size: 12288
  n_layers: 32
  n_heads: 32
  n_kv_heads: 32
  vocab_size: 126464
  embedding_size: 126464
  max_sequence_length: 4096
  mask_token_id: 126336

ibm-granite/granite-4.0-h-1b:
  model_type: granitemoehybrid
  hidden_size: 1536
  intermediate_size: 4096
  shared_intermediate_size: 4096
  num_hidden_layers: 40
  num_attention_heads: 12
  num_key_value_heads: 4
  vocab_size: 100352
  max_position_embeddings: 131072
  tie_word_embeddings: true
  num_local_experts: 0
  num_experts_per_tok: 0
  position_embedding_type: nope
  logits_scaling: 6
  mamba_n_heads: 48
  mamba_d_head: 64
  mamba_d_state: 128
  mamba_chunk_size: 256
  layer_types: [
    &m mamba, *m, *m, *m, *m, &a attention, *m, *m, *m, *m,
    *m, *m, *m, *m, *m, *a, *m, *m, *m, *m,
    *m, *m, *m, *m, *m, *a, *m, *m, *m, *m,
    *m, *m, *m, *m, *m, *a, *m, *m, *m, *m]

LiquidAI/LFM2-1.2B:
  model_type: lfm2
  hidden_size: 2048
  block_ff_dim: 12288  # of which the model takes two thirds
  num_hidden_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 65536
  max_position_embeddings: 128000
  full_attn_idxs: [2, 5, 8, 10, 12, 14]

meta-llama/Llama-3.2-1B-Instruct:
  model_type: llama
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 131072
  tie_word_embeddings: true

mistralai/Ministral-3-3B-Instruct-2512:
  model_type: mistral3
  text_config:
    model_type: ministral3
    hidden_size: 3072
    intermediate_size: 9216
    num_hidden_layers: 26
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    vocab_size: 131072
    max_position_embeddings: 262144
    tie_word_embeddings: true
  vision_config:
    model_type: pixtral
    hidden_size: 1024
    intermediate_size: 4096
    num_hidden_layers: 24
    num_attention_heads: 16
    image_size: 1540
    patch_size: 14
  quantization_config:
    quant_method: fp8
    activation_scheme: static
    weight_block_size: null
    modules_to_not_convert: [model.vision_tower, model.multi_modal_projector, lm_head]

mistralai/Mistral-7B-v0.1:
  model_type: mistral
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 32000
  max_position_embeddings: 32768

openai/gpt-oss-20b:
  model_type: gpt_oss
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  vocab_size: 201088
  max_position_embeddings: 131072
  sliding_window: 128
  num_local_experts: 32
  num_experts_per_tok: 4
  quantization_config:
    quant_method: mxfp4
    modules_to_not_convert:
      [model.layers.*.self_attn, model.layers.*.mlp.router, model.embed_tokens, lm_head]

Qwen/Qwen2.5-7B: &qwen_7b
  model_type: qwen2
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  vocab_size: 152064
  max_position_embeddings: 131072

Qwen/Qwen2.5-7B-Instruct: {<<: *qwen_7b, max_position_embeddings: 32768}

Qwen/Qwen2.5-Math-7B: {<<: *qwen_7b, max_position_embeddings: 4096}

Qwen/Qwen2.5-32B:
  model_type: qwen2
  hidden_size: 5120
  intermediate_size: 27648
  num_hidden_layers: 64
  num_attention_heads: 40
  num_key_value_heads: 8
  vocab_size: 152064
  max_position_embeddings: 131072

Qwen/Qwen3-0.6B:
  model_type: qwen3
  hidden_size: 1024
  intermediate_size: 3072
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: true

Qwen/Qwen3-8B:
  model_type: qwen3
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 151936
  max_position_embeddings: 40960

Qwen/Qwen3-30B-A3B:
  model_type: qwen3_moe
  hidden_size: 2048
  intermediate_size: 6144
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768

Qwen/Qwen3.5-0.8B:
  model_type: qwen3_5
  tie_word_embeddings: true
  text_config:
    hidden_size: 1024
    intermediate_size: 3584
    num_hidden_layers: 24
    num_attention_heads: 8
    num_key_value_heads: 2
    head_dim: 256
    vocab_size: 248320
    max_position_embeddings: 262144
    tie_word_embeddings: true
    linear_num_key_heads: 16
    linear_num_value_heads: 16
  vision_config:
    hidden_size: 768
    intermediate_size: 3072
    depth: 12
    num_heads: 12
    out_hidden_size: 1024
