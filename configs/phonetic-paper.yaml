# the audio paper: one LDA per phone, with F0 and feature selection
model:
  frontend:
    class_path: accent_torch.frontends.SegmentFeatures
  head:
    class_path: accent_torch.heads.PhoneLDA
    init_args:
      set_size: 1.0
