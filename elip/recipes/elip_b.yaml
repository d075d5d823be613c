# ELIP-B, as in the paper. The authors also train the match head: add --train-match-head.
base: elip_b
backbone: Salesforce/blip2-itm-vit-g-coco
loss: match
mapper_init: torch
prompt_dropout: 0.0
num_negatives: 1
negative_choice: sampled
skip_hardest: 3
match_score: logit
fusion: add
top_k: 20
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
  group_size: 12
  learning_rate: 1.0e-05
  num_passes: 1
  schedule: cosine
  warmup_steps: 10000
  weight_decay: 0.2
  max_gradient_norm: null
