# DeepMeaning on a small CLIP, which sees each patch alone, as the raters did.
#   python cli.py fit -c configs/meaning/clip.yaml --data.root DATA
# Add --model.by_category true if each category has many scenes.
model:
  class_path: encoders.MeaningEncoder
  init_args:
    patch_px: 96
    overlap: 0.35
    # The paper's 10 px leaves the patch edges of this grid visible.
    smooth_px: 25
    backbones:
      - name: open_clip:ViT-B-32-quickgelu/openai
        taps:
          - {layer: output, pool: none}
data:
  class_path: datamodules.MeaningDataModule
