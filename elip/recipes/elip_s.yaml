# ELIP-S, as in the paper.
base: elip_s
backbone: ViT-SO400M-14-SigLIP-384:webli
loss: sigmoid
prompt_dropout: 0.1
mapper_init: truncated_normal
num_negatives: null
learning_rate: 0.001
fusion: replace
top_k: 100
attention: full
prompt_layer: 0
prompt_scale: 1.0
num_prompts: 10
hidden_size: 10240
scale_input: false
scores: [first_stage, prompts]
max_prompted_captions: null
learn_temperature: false
captions_per_image: 1
groups_per_step: 1
epochs: 1
min_steps: 0
selection: last

# Not stated in the sources read. The optimizer's values are the defaults of the authors' ELIP-C code.
guessed:
  group_size: 10
  num_passes: 1
  schedule: cosine
  warmup_steps: 10000
  weight_decay: 0.2
  max_gradient_norm: null
