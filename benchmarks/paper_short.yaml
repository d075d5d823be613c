# The paper's design (full attention from block 0, 10 prompts), set for a short run: small steps, so that there are many.
base: elip_c
hidden_size: 768
mapper_init: torch
scale_input: true
learn_temperature: true
num_negatives: 3
max_prompted_captions: 8
max_validation_images: 40
schedule: linear
warmup_steps: 20
weight_decay: 0.1
max_gradient_norm: 1.0
fusion: tuned
num_validations: 1
top_k: 3
