# DeepSpeed ZeRO-1 on two processes: each keeps only its share of the optimizer's moments.
# It runs on two GPUs, or on the CPU where there is no GPU. The recipe sets the clipping and the precision.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
deepspeed_config:
  zero_stage: 1
  gradient_accumulation_steps: 1
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard
