# The CNN of Zhang et al. 2024: 40 dimensions of one of ResNet18's 17 layers, one ridge per window.
#   python cli.py fit -c configs/spikes/resnet18.yaml --data.root DATA
# `study layers` compares all layers and feature sets.
model:
  class_path: encoders.TrajectoryEncoder
  init_args:
    backbone:
      name: resnet18.tv_in1k
      interpolation: bicubic  # As measured in docs/; this network's default is bilinear
      crop: 0.875
    layer: 14
    feature_set: CNN
    preceding: false
data:
  class_path: datamodules.SpikeDataModule
  init_args:
    folds: 8
    select_units: true
