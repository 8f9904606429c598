# our best on the audio paper's acoustic features: normalised per recording, with rhythm
model:
  frontend:
    class_path: accent_torch.frontends.SegmentFeatures
  head:
    class_path: accent_torch.heads.PhoneLDA
    init_args:
      set_size: null
      normalise: true
      shrinkage: 0.15
      pooling: 0.8
      standardise: true
      rhythm: true
      saturation: 1.5
      contexts: false
      unfamiliar: 0.3
