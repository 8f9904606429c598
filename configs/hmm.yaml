# the audio paper's baseline: a phone recogniser and a phone bigram for each accent
model:
  frontend:
    class_path: accent_torch.frontends.SpeechFrames
  head:
    class_path: accent_torch.heads.PhoneRecognisers
