# The factorised encoder on CLIP B/32, for a laptop. Without random crops, the head trains on
# cached features.
model:
  class_path: encoders.FactorizedEncoder
  init_args:
    backbone:
      name: open_clip:ViT-B-32-quickgelu/openai
      taps:
        - {layer: transformer.resblocks.3, pool: 4}
        - {layer: transformer.resblocks.5, pool: 3}
        - {layer: transformer.resblocks.7, pool: 3}
        - {layer: transformer.resblocks.9, pool: 2}
    width: 64
    components: 256
    dropout: 0.9
    centre: true
    phases:
      - {epochs: 14, batch_size: 16, lr: 3.0e-3, warmup: 0.05, final_lr: 0.02,
         weight_decay: 10, betas: [0.9, 0.99]}
      - {epochs: 1, batch_size: 16, lr: 5.0e-6, warmup: 0.05, final_lr: 0, trunk: attention,
         weight_decay: 0.8, betas: [0.9, 0.99]}
