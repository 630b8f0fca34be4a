# The Algonauts 2023 organisers' baseline: eight AlexNet layers, standardised, 100 principal
# components, least squares. The features take 0.8 MB of memory per image.
model:
  class_path: encoders.RidgeEncoder
  init_args:
    backbones:
      - name: torchvision:alexnet
        taps:
          - {layer: features.2, pool: none, band: all}
          - {layer: features.5, pool: none, band: all}
          - {layer: features.7, pool: none, band: all}
          - {layer: features.9, pool: none, band: all}
          - {layer: features.12, pool: none, band: all}
          - {layer: classifier.2, band: all}
          - {layer: classifier.5, band: all}
          - {layer: classifier.6, band: all}
    standardise: true
    weigh_repeats: false
    max_axes: 100
    alphas: [0]
