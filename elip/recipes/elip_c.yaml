# ELIP-C, as in the paper.
base: elip_c
backbone: ViT-B-16:datacomp_xl_s13b_b90k
group_size: 40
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
  loss: infonce
  prompt_dropout: 0.0
  num_passes: 1
  schedule: cosine
  warmup_steps: 10000
  weight_decay: 0.2
  max_gradient_norm: null
