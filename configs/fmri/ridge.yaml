# Our best voxel encoder that runs on a laptop:
#   python cli.py fit -c configs/fmri/ridge.yaml --data.root DATA
# Early, middle and late layers of two networks form three bands, which each voxel weights
# separately. Earlier layers keep a finer grid, because early visual cortex is tuned to position.
model:
  class_path: encoders.RidgeEncoder
  init_args:
    backbones:
      - name: resnet18.tv_in1k
        interpolation: bicubic  # As measured in docs/; this network's default is bilinear
        taps:
          - {layer: layer1, pool: 7, band: early}
          - {layer: layer2, pool: 4, band: early}
          - {layer: layer3, pool: 3, band: middle}
          - {layer: layer4, pool: 2, band: late}
      - name: open_clip:ViT-B-32-quickgelu/openai
        taps:
          - {layer: transformer.resblocks.3, pool: 4, band: early}
          - {layer: transformer.resblocks.5, pool: 3, band: middle}
          - {layer: transformer.resblocks.7, pool: 3, band: middle}
          - {layer: transformer.resblocks.9, pool: 2, band: late}
          - {layer: transformer.resblocks.9, pool: class, band: late}
          - {layer: transformer.resblocks.11, pool: 2, band: late}
          - {layer: transformer.resblocks.11, pool: class, band: late}
