# A small VMamba for all subjects, for a laptop. No pretrained weights exist for it, so it learns
# from the responses alone and is far less accurate than the other encoders.
model:
  class_path: encoders.VMambaEncoder
  init_args:
    backbone:
      name: vmamba:nano
      weights: untrained
      size_px: 64
      taps:
        - {layer: layers.2.blocks, pool: none}
    phases:
      - {trunk: all, epochs: 20, batch_size: 32, lr: 1.0e-3, warmup: 0.1, final_lr: 0,
         weight_decay: 0.05, patience: 6, min_crop: 0.8}
