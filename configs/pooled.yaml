# the usual baseline: a linear classifier on a pretrained encoder's mean frame
model:
  frontend:
    class_path: accent_torch.frontends.SpeechEncoder
    init_args:
      model: openai/whisper-small
      segments: false
  head:
    class_path: accent_torch.heads.PooledLDA
    init_args:
      layers: [67%, 83%]
