# Nguyen et al. 2023, third in Algonauts 2023: one member of their ensemble, with their report's
# learning rate. The model holds one 1.4 GB backbone per subject.
model:
  class_path: encoders.FinetuneEncoder
  init_args:
    backbone:
      name: convnext_xlarge.fb_in22k_ft_in1k_384
      taps:
        - {layer: head.pre_logits}
    embedding: 512
    phases:
      - {trunk: all, epochs: 12, batch_size: 8, lr: 1.0e-4, final_lr: 0, weight_decay: 0.01, patience: 3}
      - {trunk: all, epochs: 12, batch_size: 8, lr: 1.0e-4, final_lr: 0, weight_decay: 0.01, patience: 3,
         per_subject: true}
