# The fine-tuned encoder on the first three stages of ResNet-18, for a laptop. The heads start from
# the ridge solution, so a few epochs are enough.
model:
  class_path: encoders.FinetuneEncoder
  init_args:
    backbone:
      name: resnet18.tv_in1k
      interpolation: bicubic  # As measured in docs/; this network's default is bilinear
      size_px: 96
      taps:
        - {layer: layer3, pool: 2}
    embedding: 16
    phases:
      - {trunk: all, epochs: 3, batch_size: 32, lr: 1.0e-4, final_lr: 0, ridge_start: true}
      - {trunk: all, epochs: 1, batch_size: 32, lr: 2.0e-5, final_lr: 0, ridge_start: true,
         per_subject: true}
