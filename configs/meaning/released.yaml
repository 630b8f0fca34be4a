# DeepMeaning with the grid of the authors' released tool. With their heads it needs no fit:
#   python cli.py predict -c configs/meaning/released.yaml --model.heads_from HEADS --images IMAGES
# Without --model.heads_from, `fit` trains new heads on this grid.
model:
  class_path: encoders.MeaningEncoder
  init_args:
    patch_px: 128
    overlap: 0.73
    smooth_px: 15
    by_category: true
    alphas: [0]
    backbones:
      - name: open_clip:coca_ViT-L-14/mscoco_finetuned_laion2b_s13b_b90k
        taps:
          - {layer: output, pool: none}
data:
  class_path: datamodules.MeaningDataModule
