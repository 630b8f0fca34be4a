# DeepMeaning as in Hayes and Henderson's 2023 preprint. A GPU is recommended.
#   python cli.py fit -c configs/meaning/deepmeaning.yaml --data.root DATA
# Least squares on 768 features needs many scenes: the paper had about 140 per category.
model:
  class_path: encoders.MeaningEncoder
  init_args:
    patch_px: 96
    overlap: 0.35
    smooth_px: 10
    by_category: true
    alphas: [0]
    backbones:
      - name: open_clip:coca_ViT-L-14/mscoco_finetuned_laion2b_s13b_b90k
        taps:
          - {layer: output, pool: none}
data:
  class_path: datamodules.MeaningDataModule
