import pytest
import yaml

from yolonsa import YolonsaError
from yolonsa.engine.pipeline.run_directory import RUN_DIRECTORY_KIND, find_resume_directory, lock_directory


@pytest.fixture
def find_directory(tmp_path):
    """A function that writes `runs`, each as (directory, name=, is finished), and resolves `resume=True`."""

    def find(name, *runs):
        for directory, stored_name, is_finished in runs:
            (tmp_path / directory).mkdir(parents=True)
            (tmp_path / directory / "config.yaml").write_text(yaml.safe_dump({"keys": {"name": stored_name}}))
            if is_finished:
                (tmp_path / directory / "metrics.json").touch()
        return find_resume_directory(RUN_DIRECTORY_KIND, True, str(tmp_path), name).relative_to(tmp_path).as_posix()

    return find


@pytest.mark.parametrize("name", ["site", "site2", None])
def test_resume_finds_the_unfinished_numbered_run(find_directory, name):
    assert find_directory(name, ("train", None, True), ("site", "site", True), ("site2", "site", False)) == "site2"


def test_resume_finds_a_numbered_run_in_a_subdirectory(find_directory):
    assert find_directory("a/b+", ("a/b+", "a/b+", True), ("a/b+2", "a/b+", False)) == "a/b+2"


def test_resume_does_not_select_a_run_of_another_name(find_directory):
    assert find_directory("exp1", ("exp1", "exp1", True), ("exp12", "exp12", False)) == "exp1"


def test_resume_prefers_the_default_name(find_directory):
    assert find_directory(None, ("train2", None, False), ("site", "site", False)) == "train2"


@pytest.mark.parametrize("name", ["site", None])
def test_resume_refuses_to_choose_among_unfinished_runs(find_directory, name):
    with pytest.raises(YolonsaError, match=r"Several runs are unfinished: .*site2, .*site3"):
        find_directory(name, ("site", "site", True), ("site2", "site", False), ("site3", "site", False))


def test_resume_command_is_quoted(tmp_path, caplog):
    caplog.set_level("INFO")
    with pytest.raises(KeyboardInterrupt), lock_directory(tmp_path / "my runs", RUN_DIRECTORY_KIND):
        raise KeyboardInterrupt
    assert caplog.messages == [f"Interrupted. To resume: yolonsa train 'resume={tmp_path}/my runs'"]
