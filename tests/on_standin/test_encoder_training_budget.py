import json

import standin
from support import records, run, write_records

from accent_torch.benchmark.training_step import TrainingStep


def test_a_training_step_never_waits_for_the_device():
    (step := TrainingStep("tiny", 2, standin.DEVICE))()
    with standin.counting() as counts:
        step()
    assert (counts["syncs"], counts["blocking_uploads"]) == (0, 0)
    assert 0 < counts["launches"] <= 800


def test_further_steps_of_a_whole_run_add_no_syncs(corpus, encoder, tmp_path):
    options = {
        "config": "phonetic-tuned",
        "model_frontend_model": encoder,
        "model.augmentation.copies": 0,
        "model.encoder_training.batch_size": 2,
        "model.encoder_training.learning_rate": 1e-12,
        "data_manifest": write_records(tmp_path / "m.csv", records(corpus)[::2]),
        "trainer_max_epochs": 1,
        "trainer_enable_progress_bar": False,
    }
    syncs = []
    for steps in (2, 12):
        with standin.counting() as counts:
            assert run("fit", out=tmp_path, **options, **{"model.encoder_training.steps_per_epoch": steps}) == 0
        syncs.append(counts["syncs"])
    assert "encoder_training" in json.loads((tmp_path / "fit.json").read_text())["chosen"]
    assert syncs[1] <= syncs[0]
