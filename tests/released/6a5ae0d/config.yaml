# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: 0
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: false
  use_distributed_sampler: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  frontend:
    class_path: accent_torch.frontends.SegmentFeatures
    init_args:
      low_hz: 300.0
      high_hz: 3400.0
  head:
    class_path: accent_torch.heads.PhoneLDA
    init_args:
      set_size: null
      normalise: true
      shrinkage: 0.15
      pooling: 0.8
      f0: true
      min_segments: 10
      standardise: true
      rhythm: true
      saturation: 1.5
      contexts: false
  aligner:
    class_path: accent_torch.frontends.Aligner
    init_args:
      lexicon: null
      language: en
      speakers: []
      labels: []
      minutes: 5.0
      wideband: false
  lips_frontend: null
  lips_head: null
  learning_rate: 0.05
data:
  manifest: corpus.csv
  store: null
  tier: ''
  mouth_only: false
  num_workers: null
  batch_mb: null
  timeout: 120.0
  retry_failed: false
  recogniser: openai/whisper-base
