# Lane and Kiar 2023, sixth in Algonauts 2023. Batch sizes are per process: divide them by the
# number of GPUs to keep the published ones.
model:
  class_path: encoders.FactorizedEncoder
  init_args:
    backbone:
      name: eva02_base_patch14_224.mim_in22k
      taps:
        - {layer: blocks.0, pool: none}
        - {layer: blocks.2, pool: none}
        - {layer: blocks.4, pool: none}
        - {layer: blocks.6, pool: none}
        - {layer: blocks.8, pool: none}
        - {layer: blocks.10, pool: none}
    width: 1024
    components: 2048
    dropout: 0.9
    phases:
      - {epochs: 40, batch_size: 512, lr: 6.0e-4, warmup: 0.05, final_lr: 0.05,
         weight_decay: 0.8, betas: [0.9, 0.99], min_crop: 0.8}
      - {epochs: 6, batch_size: 192, lr: 1.0e-5, warmup: 0.05, final_lr: 0, trunk: attention,
         weight_decay: 0.8, betas: [0.9, 0.99], min_crop: 0.8}
