# our best from sound: one LDA per phone on a pretrained encoder
model:
  frontend:
    class_path: accent_torch.frontends.SpeechEncoder
    init_args:
      model: openai/whisper-small
      segments: false
  head:
    class_path: accent_torch.heads.FramePhoneLDA
