# Like meaning/clip, but patches are not enlarged, so they have 10 tokens instead of 50.
#   python cli.py fit -c configs/meaning/clip_fast.yaml --data.root DATA
# A middle layer adds no computation and compensates for the less accurate embedding.
model:
  class_path: encoders.MeaningEncoder
  init_args:
    patch_px: 96
    overlap: 0.35
    smooth_px: 25
    backbones:
      - name: open_clip:ViT-B-32-quickgelu/openai
        size_px: 96
        taps:
          - {layer: transformer.resblocks.4, pool: 1}
          - {layer: output, pool: none}
data:
  class_path: datamodules.MeaningDataModule
