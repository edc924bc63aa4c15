"""The mid-stage checkpoint that release 0.3.0 wrote. See tests/formats/write_version_1.py."""

import tarfile
from pathlib import Path

import yolonsa
from yolonsa.engine.training.stage_store import StageDirectory

ARCHIVE_PATH = Path(__file__).parents[2] / "formats" / "version_1.tar.xz"


def test_trainer_continues_from_version_1_checkpoint(tmp_path, monkeypatch, stub_report):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    [checkpoint_path] = tmp_path.glob("interrupted_run/resume/*/progress.pt")
    checkpoint, load_state = StageDirectory(checkpoint_path.parent).load_state("progress"), StageDirectory.load_state
    steps_by_stage = {}

    class StepRecorder(yolonsa.Callback):
        def on_stage_start(self, event):
            steps_by_stage[event.name] = []

        def on_step_end(self, event):
            steps_by_stage[event.stage].append(event.step)

    # `resume` restarts a stage of another algorithm version, so the checkpoint is injected into a new run.
    def load_injected_state(directory, name):
        return checkpoint if name == "progress" and "s3" in steps_by_stage else load_state(directory, name)

    monkeypatch.setattr(StageDirectory, "load_state", load_injected_state)
    keys = {"data": "dataset/data.yaml", "model": "finished_run/weights/best.pt", "scheme": "nsa", "steps": 6}
    keys |= {"lr0": 0.002, "lid": 1, "insd": 0.2, "s3.anchored": False}  # the settings of that version
    result = yolonsa.train(**keys, imgsz=64, batch=4, amp=False, device="cpu", callbacks=[StepRecorder()])
    assert steps_by_stage["s3"] == [4, 5, 6]
    assert (result.folder / "results.csv").read_text().count("\ns3,") == 6
