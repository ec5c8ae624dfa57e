"""Which version folders of a Triton repository may become the default."""

import pytest

from tripod.config import load_settings
from tripod.supervisor.catalogue import scan


@pytest.mark.parametrize(
    ("folders", "config", "loaded", "only_if_named"),
    [
        (["1", "02"], "", ["1"], ["02"]),
        (["0", "007"], "", ["0"], ["007"]),
        (["1", "02", "3", "04"], "version_policy { latest { num_versions: 2 } }", ["3", "1"], ["02", "04"]),
        (["1", "02", "2"], "version_policy { all {} }", ["2", "1"], ["02"]),
        (["01", "02"], "", ["02"], []),
        (["1", "02"], None, ["02"], []),
    ],
)
def test_a_folder_with_a_leading_zero_is_served_only_by_name(tmp_path, folders, config, loaded, only_if_named):
    for name in folders:
        (tmp_path / "pets" / name).mkdir(parents=True)
        (tmp_path / "pets" / name / "model.onnx").touch()
    if config is not None:
        (tmp_path / "pets/config.pbtxt").write_text(config)
    found = scan(load_settings({"model": [str(tmp_path)]}))
    pets = found.models["pets"]
    assert (list(pets.eager), sorted(pets.versions)) == (loaded, sorted(folders))
    assert sorted(set(folders) - set(pets.candidates)) == only_if_named
    assert sorted(name for name, why in found.skipped.items() if "zero" in why) == [f"pets/{n}" for n in only_if_named]
