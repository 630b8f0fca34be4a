# The Algonauts 2023 organisers' baseline on pooled ResNet-18 layers, for a laptop.
model:
  class_path: encoders.RidgeEncoder
  init_args:
    backbones:
      - name: resnet18.tv_in1k
        interpolation: bicubic  # As measured in docs/; this network's default is bilinear
        taps:
          - {layer: layer1, pool: 7, band: all}
          - {layer: layer2, pool: 4, band: all}
          - {layer: layer3, pool: 3, band: all}
          - {layer: layer4, pool: 2, band: all}
    standardise: true
    weigh_repeats: false
    max_axes: 100
    alphas: [0]
