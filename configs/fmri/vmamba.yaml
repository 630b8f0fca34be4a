# Piskovskyi et al. 2024. Get vssm_tiny_0230_ckpt_epoch_262.pth from the row VMamba-T[s2l5] of
# assets/performance.md in github.com/MzeroMiko/VMamba, and add --model.backbone.weights PATH.
model:
  class_path: encoders.VMambaEncoder
  init_args:
    backbone:
      name: vmamba:tiny
      taps:
        - {layer: layers.3.blocks, pool: none}
    phases:
      - {per_subject: true, trunk: all, epochs: 150, batch_size: 64, lr: 1.0e-4, patience: 5}
