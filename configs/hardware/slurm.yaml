# Two nodes of four GPUs under SLURM. num_nodes and devices must match the job:
#   srun --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 \
#     python cli.py fit -c configs/fmri/factorized.yaml -c configs/hardware/slurm.yaml \
#     --data.root DATA --run_dir RUN
# RUN and VENTRALIS_CACHE must be on a file system that all nodes share.
trainer:
  accelerator: cuda
  num_nodes: 2
  devices: 4
  strategy: ddp
  precision: bf16-mixed
data:
  init_args:
    batch_size: 512
