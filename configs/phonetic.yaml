# the same features, normalised per recording, with shrinkage
model:
  frontend:
    class_path: accent_torch.frontends.SegmentFeatures
  head:
    class_path: accent_torch.heads.PhoneLDA
    init_args:
      set_size: null
      normalise: true
      shrinkage: 0.1
      pooling: 0.8
