# phonetic-deep, with the encoder trained through the head; it wants a GPU
model:
  frontend:
    class_path: accent_torch.frontends.SpeechEncoder
    init_args:
      model: openai/whisper-small
      segments: false
  head:
    class_path: accent_torch.heads.FramePhoneLDA
  encoder_training:
    learn: adapters
trainer:
  max_epochs: 4
  gradient_clip_val: 1.0
