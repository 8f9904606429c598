# pooled and visual, fused
model:
  frontend:
    class_path: accent_torch.frontends.SpeechEncoder
    init_args:
      model: openai/whisper-small
      segments: false
  head:
    class_path: accent_torch.heads.PooledLDA
  lips_frontend:
    class_path: accent_torch.frontends.MouthFeatures
    init_args:
      frame_rate: 25
  lips_head:
    class_path: accent_torch.heads.SoftWords
