# The spiking network of Zhang et al. 2024: 40 dimensions of one of SEW-ResNet18's 17 layers.
#   python cli.py fit -c configs/spikes/sew_resnet18.yaml --data.root DATA \
#       --model.backbone.weights sew18_checkpoint_319.pth
# The checkpoint is at https://figshare.com/articles/software/Spike-Element-Wise-ResNet/14752998
model:
  class_path: encoders.TrajectoryEncoder
  init_args:
    backbone:
      name: spikingjelly:sew_resnet18
      crop: 0.875
    layer: 14
    feature_set: T-avg
    preceding: false
data:
  class_path: datamodules.SpikeDataModule
  init_args:
    folds: 8
    select_units: true
