# our best from lips: soft words of the mouth's look, shape and motion, in time order
model:
  frontend:
    class_path: accent_torch.frontends.MouthFeatures
    init_args:
      frame_rate: 25
  head:
    class_path: accent_torch.heads.SoftWords
