# The ROI transformer on DINOv2-S, with one decoder for all subjects, for a laptop.
model:
  class_path: encoders.RoiTransformerEncoder
  init_args:
    backbone:
      name: vit_small_patch14_dinov2.lvd142m
      size_px: 140
      taps:
        - {layer: blocks.7, pool: 5}
    heads: 6
    feedforward: 384
    dropout: 0.1
    phases:
      - {epochs: 12, batch_size: 32, lr: 3.0e-4, final_lr: 0, weight_decay: 0.1, clip: 0.1}
