# the same features, normalised per recording, with rhythm and shrinkage
model:
  frontend:
    class_path: accent_torch.frontends.SegmentFeatures
  head:
    class_path: accent_torch.heads.PhoneLDA
    init_args:
      set_size: null
      normalise: true
      shrinkage: 0.03
      pooling: 0.8
      standardise: true
      rhythm: true
      saturation: 1.5
