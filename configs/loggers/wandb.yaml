# Log to Weights & Biases instead of to CSV. Run `wandb login` first, or set WANDB_MODE=offline.
#   python cli.py fit -c configs/fmri/ridge.yaml -c configs/loggers/wandb.yaml --data.root DATA
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: ventralis
