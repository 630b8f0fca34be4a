# All GPUs of one machine. Add it after a model's config:
#   python cli.py fit -c configs/fmri/factorized.yaml -c configs/hardware/gpus.yaml --data.root DATA
trainer:
  accelerator: cuda
  devices: -1
  strategy: ddp
  precision: bf16-mixed
data:
  init_args:
    batch_size: 512
