# Two processes on one machine: one per GPU, or two on the CPU where there is no GPU.
# MULTI_GPU is right for both. Accelerate's MULTI_CPU starts a single process unless MPI is set up.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: all
mixed_precision: "no"
use_cpu: false
