# the visual paper: mouth descriptors, a bag of words and an SVM
model:
  frontend:
    class_path: accent_torch.frontends.MouthFeatures
    init_args:
      frame_rate: 15
  head:
    class_path: accent_torch.heads.VisualWords
    init_args:
      descriptor: dct
